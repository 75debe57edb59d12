// The scalar operations of a generated body. Each gives what XLA does, at the edges too.
#include "runtime/common.cuh"

template <typename T>
struct alignas(2 * sizeof(T)) Complex {
  T real, imag;

  Complex operator-() const { return {-real, -imag}; }
  Complex operator+(Complex y) const { return {real + y.real, imag + y.imag}; }
  Complex operator-(Complex y) const { return {real - y.real, imag - y.imag}; }
  Complex operator*(Complex y) const {
    return {real * y.real - imag * y.imag, real * y.imag + imag * y.real};
  }
  bool operator==(Complex y) const { return real == y.real && imag == y.imag; }
  bool operator!=(Complex y) const { return !(*this == y); }
};

// clang-format off
template <typename T> constexpr bool kIsComplex = false;
template <typename T> constexpr bool kIsComplex<Complex<T>> = true;
template <typename T> constexpr bool kIsFloat = false;
template <> constexpr bool kIsFloat<float> = true;
template <> constexpr bool kIsFloat<double> = true;
template <typename T> constexpr bool kIsBool = false;
template <> constexpr bool kIsBool<bool> = true;
template <typename T> constexpr bool kIsSigned = T(-1) < T(0);

// Registers hold 16-bit floats widened.
template <typename T> T Read(T x) { return x; }
float Read(Half x) { return Widen(x); }
float Read(BFloat16 x) { return Widen(x); }
template <typename T> void Write(T& to, T x) { to = x; }
void Write(Half& to, float x) { to = Narrow<Half>(x); }
void Write(BFloat16& to, float x) { to = Narrow<BFloat16>(x); }
template <typename T> float Rounded(float x) { return Widen(Narrow<T>(x)); }

template <typename T> T Max(T a, T b) { return a > b || a != a ? a : b; }
template <typename T> T Min(T a, T b) { return a < b || a != a ? a : b; }
template <typename T> T Not(T x) { return kIsBool<T> ? !x : ~x; }
template <typename T> T Sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : x; }
template <typename T> T Conjugate(T x) { return x; }
template <typename T> Complex<T> Conjugate(Complex<T> x) { return {x.real, -x.imag}; }
// clang-format on

// Integers wrap around, which in C++ only unsigned ones may.
template <typename T>
auto Unsigned(T x) {
  if constexpr (sizeof(T) == 8) {
    return static_cast<unsigned long long>(x);
  } else {
    return static_cast<unsigned>(x);
  }
}

template <typename T>
auto Abs(T x) {
  if constexpr (kIsComplex<T>) {
    return hypot(x.real, x.imag);
  } else if constexpr (kIsFloat<T>) {
    return fabs(x);
  } else {
    return x < 0 ? T(-Unsigned(x)) : x;
  }
}

template <typename T>
Complex<T> exp(Complex<T> x) {
  const T size = exp(x.real);
  return {size * cos(x.imag), x.imag == 0 ? x.imag : size * sin(x.imag)};
}

template <typename T>
T Divide(T a, T b) {
  if constexpr (kIsComplex<T>) {
    // Scaled, so that the divisor's square does not overflow.
    const auto size = Max(fabs(b.real), fabs(b.imag));
    if (size == 0) return {a.real / size, a.imag / size};
    if (size == size && !IsFinite(size)) return a * T{0, 0};
    const T unit = {b.real / size, b.imag / size}, product = a * Conjugate(unit);
    const auto divisor = unit.real * b.real + unit.imag * b.imag;
    return {product.real / divisor, product.imag / divisor};
  } else if constexpr (kIsFloat<T>) {
    return sizeof(T) == 4 ? FastDivide(a, b) : a / b;
  } else {
    return b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? T(-Unsigned(a)) : a / b;
  }
}

template <typename T>
T Remainder(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return fmod(a, b);
  } else {
    return b == 0 ? a : kIsSigned<T> && b == T(-1) ? 0 : a % b;
  }
}

template <typename T>
T ShiftLeft(T x, T by) {
  return Unsigned(by) < 8 * sizeof(T) ? Unsigned(x) << by : 0;
}

template <bool keeps_sign, typename T>
T ShiftRight(T x, T by) {
  constexpr int kBits = 8 * sizeof(T), kSpare = 64 - kBits;
  const bool is_inverted = keeps_sign && Unsigned(x) >> (kBits - 1) & 1;
  const auto bits = static_cast<unsigned long long>(is_inverted ? ~x : x) << kSpare >> kSpare;
  const auto shifted = Unsigned(by) < kBits ? bits >> by : 0;
  return is_inverted ? ~shifted : shifted;
}

// A float saturates an integer, and NaN gives 0.
template <typename To, typename From>
To Convert(From x) {
  if constexpr (kIsComplex<To>) {
    using Part = decltype(To::real);
    if constexpr (kIsComplex<From>) {
      return {Part(x.real), Part(x.imag)};
    } else {
      return {Part(x), 0};
    }
  } else if constexpr (kIsComplex<From>) {
    return kIsBool<To> ? To(x != From{}) : Convert<To>(x.real);
  } else if constexpr (kIsFloat<From> && !kIsFloat<To> && !kIsBool<To>) {
    constexpr To kMost = ~0ULL >> (64 - 8 * sizeof(To) + kIsSigned<To>), kLeast = ~kMost;
    return x != x ? 0 : x >= From(kMost) ? kMost : x <= From(kLeast) ? kLeast : To(x);
  } else {
    return static_cast<To>(x);
  }
}

template <int exponent, typename T>
T Power(T x) {
  if constexpr (exponent < 0) {
    return Divide(Convert<T>(1), Power<-exponent>(x));
  } else if constexpr (exponent < 2) {
    return exponent ? x : Convert<T>(1);
  } else {
    const T root = Power<exponent / 2>(x);
    return exponent % 2 ? root * root * x : root * root;
  }
}

template <typename T, typename... Rest>
T Horner(T x, T constant, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0) {
    return constant;
  } else {
    return Horner(x, rest...) * x + constant;
  }
}

template <typename Which, typename T, typename... Rest>
T Select(Which which, T first, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0) {
    return first;
  } else {
    return which <= 0 ? first : Select(which - 1, rest...);
  }
}

// All of the warp must call it.
template <typename T>
T Shuffle(T x, int distance) {
  if constexpr (kIsComplex<T>) {
    return {Shuffle(x.real, distance), Shuffle(x.imag, distance)};
  } else {
    return __shfl_xor_sync(kAllLanes, +x, distance);
  }
}
