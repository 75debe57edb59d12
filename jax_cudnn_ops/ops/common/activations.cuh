// Each activation and its slope, with the corners and NaN of activations.py.
#include "runtime/common.cuh"

enum class Activation {
  kIdentity,
  kRelu,
  kClippedRelu,
  kLeakyRelu,
  kElu,
  kSigmoid,
  kHardSigmoid,
  kTanh,
  kSilu,
  kHardSwish,
  kMish,
  kGelu,
  kGeluExact,
  kSoftplus,
  kSqrt,
  kComplement
};

template <typename T>
struct ValueAndSlope {
  T value, slope;
};

template <Activation kind, typename T>
ValueAndSlope<T> Activate(T x, T coef) {
  // The tanh form of gelu is x * sigmoid(x * (kLinear + kCubic * x^2)).
  constexpr T kLinear = 1.5957691216057308, kCubic = 0.044715 * 1.5957691216057308;
  switch (kind) {
    case Activation::kIdentity:
      return {x, 1};
    case Activation::kRelu:
      return {x < 0 ? 0 : x, T(x > 0)};
    case Activation::kClippedRelu:
      return {x < 0 ? 0 : x >= coef ? coef : x, T(x > 0 && x < coef)};
    case Activation::kLeakyRelu:
      return {x >= 0 ? x : coef * x, x >= 0 ? 1 : coef};
    case Activation::kElu:
      return {x > 0 ? x : coef * expm1(x), x > 0 ? 1 : coef * exp(x)};
    case Activation::kSigmoid: {
      const T gate = Sigmoid(x);
      return {gate, gate * (1 - gate)};
    }
    case Activation::kHardSigmoid: {
      const auto ramp = Activate<Activation::kClippedRelu>(x + 3, T(6));
      return {ramp.value * T(1. / 6), ramp.slope * T(1. / 6)};
    }
    case Activation::kTanh: {
      const T y = tanh(x);
      return {y, (1 - y) * (1 + y)};
    }
    case Activation::kSilu: {
      const T gate = Sigmoid(x), y = x * gate;
      return {y, gate + y * (1 - gate)};
    }
    case Activation::kHardSwish: {
      const auto gate = Activate<Activation::kHardSigmoid>(x, coef);
      return {x * gate.value, gate.value + (gate.slope > 0 ? x * T(1. / 6) : 0)};
    }
    case Activation::kMish: {
      // tanh(softplus(x)) is (1 - rest^2) / (1 + rest^2), in which nothing overflows.
      const T gate = Sigmoid(x), rest = 1 - gate, share = 1 / (1 + rest * rest);
      const T bend = gate * (1 + rest) * share, secant = 2 * rest * share;
      return {x * bend, bend + x * gate * secant * secant};
    }
    case Activation::kGelu: {
      const T gate = Sigmoid(x * (kLinear + kCubic * x * x)), y = x * gate;
      return {y, gate + y * (1 - gate) * (kLinear + 3 * kCubic * x * x)};
    }
    case Activation::kGeluExact: {
      constexpr T kRootOfHalf = 0.7071067811865476, kPeak = 0.3989422804014327;
      const T gate = erfc(x * -kRootOfHalf) / 2;
      return {x * gate, gate + x * kPeak * exp(x * x / -2)};
    }
    case Activation::kSoftplus:
      return {(x < 0 ? 0 : x) + log1p(exp(-fabs(x))), Sigmoid(x)};
    case Activation::kSqrt:
      return {sqrt(x), 1 / (2 * sqrt(x))};
    default:
      return {1 - x, -1};
  }
}
