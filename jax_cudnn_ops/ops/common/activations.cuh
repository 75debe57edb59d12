// Each activation and its slope, with the corners and NaN of activations.py.
#include "runtime/common.cuh"

enum class Activation {
  kIdentity,
  kRelu,
  kClippedRelu,
  kElu,
  kSigmoid,
  kTanh,
  kSilu,
  kGelu,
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
    case Activation::kElu:
      return {x > 0 ? x : coef * expm1(x), x > 0 ? 1 : coef * exp(x)};
    case Activation::kSigmoid: {
      const T gate = Sigmoid(x);
      return {gate, gate * (1 - gate)};
    }
    case Activation::kTanh: {
      const T y = tanh(x);
      return {y, (1 - y) * (1 + y)};
    }
    case Activation::kSilu: {
      const T gate = Sigmoid(x), y = x * gate;
      return {y, gate + y * (1 - gate)};
    }
    case Activation::kGelu: {
      const T gate = Sigmoid(x * (kLinear + kCubic * x * x)), y = x * gate;
      return {y, gate + y * (1 - gate) * (kLinear + 3 * kCubic * x * x)};
    }
    case Activation::kSoftplus:
      return {(x < 0 ? 0 : x) + log1p(exp(-fabs(x))), Sigmoid(x)};
    case Activation::kSqrt:
      return {sqrt(x), 1 / (2 * sqrt(x))};
    default:
      return {1 - x, -1};
  }
}
