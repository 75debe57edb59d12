// Probabilities of any smallness. A logarithm near -1000 keeps only four digits after its point,
// and a product of probabilities underflows. So a weight is a float with an exponent of its own.
#include "runtime/common.cuh"

// T, kThreads, kFrames, kLabels, kBlank, and what the other headers name
#include "constants"

using Wide = WideOf<T>;

constexpr Wide kNever = -1e30;  // Stands for the logarithm of zero, as in reference.py.
constexpr Wide kLog2E = 1.4426950408889634, kLn2 = 0.6931471805599453;
constexpr int kColumns = kLabels + 1;  // Of a lattice: one for each count of the labels so far.

inline float Exp2(float x) { return FastExp2(x); }
inline double Exp2(double x) { return exp2(x); }
inline float Ratio(float a, float b) { return __fdividef(a, b); }
inline double Ratio(double a, double b) { return a / b; }

// `mantissa * 2^exponent`. The exponent is whole, so its sums are exact. NaN lies in the mantissa.
struct alignas(2 * sizeof(Wide)) Weight {
  static Weight Zero() { return {1, kNever * kLog2E}; }
  static Weight One() { return {1, 0}; }

  static Weight OfLog(Wide log) {
    const Wide power = log * kLog2E < Zero().exponent ? Zero().exponent : log * kLog2E;
    const Wide whole = rint(power);
    return {Exp2(power == whole ? 0 : power - whole), whole};  // A fused product would not cancel.
  }

  Wide Log() const { return (exponent + log2(mantissa)) * kLn2; }

  // A step changes a mantissa by a few bits at most, so this is due only now and then.
  void Rescale() {
    int bits;
    mantissa = frexp(mantissa, &bits);
    exponent = fmax(exponent + bits, Zero().exponent);
  }

  Wide mantissa, exponent;
};

inline Weight operator*(Weight a, Weight b) {
  return {a.mantissa * b.mantissa, a.exponent + b.exponent};
}

// Where two ways meet: their weight, and the share of it that came by the second.
struct Junction {
  Weight weight;
  Wide share;
};

// Adds the ways up, or keeps the better one, which at a tie is the first.
template <bool keeps_best = false>
Junction Join(Weight a, Weight b) {
  const Wide exponent = fmax(a.exponent, b.exponent);
  const Wide first = a.mantissa * Exp2(a.exponent - exponent);
  const Wide second = b.mantissa * Exp2(b.exponent - exponent);
  if (keeps_best) return {{second > first ? second : first, exponent}, Wide(second > first)};
  return {{first + second, exponent}, Ratio(second, first + second)};
}

// A row's labels, which are padded with blanks.
struct Labels {
  int operator[](int i) const { return 0 <= i && i < kLabels ? first[i] : kBlank; }
  bool Reach(int column) const { return column == 0 || (*this)[column - 1] != kBlank; }
  bool EndAt(int column) const { return Reach(column) && (*this)[column] == kBlank; }

  const int* first;
};

// An argument that holds structs.
template <typename To, typename From>
To* As(Tensor<From> tensor) {
  return reinterpret_cast<To*>(tensor.data());
}
