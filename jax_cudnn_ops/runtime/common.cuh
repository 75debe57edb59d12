// A kernel's arguments, and the vectors in which it moves them.
#include "runtime/hardware.cuh"

// An argument. The launch's second axis counts the call's groups.
template <typename T>
struct Tensor {
  T* data() const { return first + blockIdx.y * group_stride; }
  T* operator+(long long index) const { return data() + index; }
  T& operator[](long long index) const { return data()[index]; }

  T* first;
  long long group_stride;
};

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

constexpr long long CeilDiv(long long a, long long b) { return (a + b - 1) / b; }
constexpr long long Least(long long a, long long b) { return a < b ? a : b; }

// Whether `0 <= i < size`.
template <typename Index>
bool IsBelow(Index i, long long size) {
  return sizeof(Index) == 4 ? unsigned(i) < unsigned(size) : 0 <= i && i < size;
}

// Removes the last digit, in this base, from a number that is not negative.
template <long long base, typename Index>
Index TakeDigit(Index& number) {
  const Index rest = sizeof(Index) == 4 ? unsigned(number) / unsigned(base) : number / base;
  const Index digit = number - rest * Index(base);
  number = rest;
  return digit;
}

template <typename To, typename From>
To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

inline float Infinity() { return __int_as_float(0x7f800000); }

template <typename T>
bool IsFinite(T x) {
  return fabs(x) < Infinity();
}

float Widen(float x) { return x; }
double Widen(double x) { return x; }

// The type that arithmetic on a `T` runs in.
template <typename T>
using WideOf = decltype(Widen(T()));

template <typename T>
T Narrow(WideOf<T> x) {
  if constexpr (sizeof(T) == 2) {
    return {static_cast<unsigned short>(NarrowPair(T(), x, 0))};
  } else {
    return x;
  }
}

// The widest access that divides so many bytes.
template <int bytes, int width = (bytes % 16 ? bytes & -bytes : 16)>
struct Access;
// clang-format off
template <int bytes> struct Access<bytes, 1> { using Word = unsigned char; };
template <int bytes> struct Access<bytes, 2> { using Word = unsigned short; };
template <int bytes> struct Access<bytes, 4> { using Word = unsigned; };
template <int bytes> struct Access<bytes, 8> { using Word = uint2; };
template <int bytes> struct Access<bytes, 16> { using Word = uint4; };
// clang-format on

// Adjacent elements, still packed. In memory they must be aligned as a `Word` is.
template <typename T, int n>
struct Vector {
  using Word = typename Access<n * sizeof(T)>::Word;
  static constexpr int kWords = n * sizeof(T) / sizeof(Word);
  struct Items {
    T at[n];
  };

  T operator[](int i) const { return BitCast<Items>(*this).at[i]; }

  Word words[kWords];
};

template <typename T, int n, typename From>
Vector<T, n> Pack(const From (&x)[n]) {
  if constexpr (sizeof(T) == 2 && n % 2 == 0) {
    unsigned pairs[n / 2];
    for (int i = 0; i < n / 2; ++i) pairs[i] = NarrowPair(T(), x[2 * i], x[2 * i + 1]);
    return BitCast<Vector<T, n>>(pairs);
  } else {
    T items[n];
    for (int i = 0; i < n; ++i) items[i] = Narrow<T>(x[i]);
    return BitCast<Vector<T, n>>(items);
  }
}

// Whether the caches should keep what an access touches.
enum class Reuse { kLikely, kNever };

// From global memory that no thread of the launch writes.
template <int n, Reuse reuse = Reuse::kLikely, typename T>
Vector<T, n> Load(const T* from) {
  Vector<T, n> x;
  const auto* words = reinterpret_cast<const typename Vector<T, n>::Word*>(from);
  for (int i = 0; i < x.kWords; ++i) {
    x.words[i] = reuse == Reuse::kLikely ? __ldg(words + i) : __ldcs(words + i);
  }
  return x;
}

template <Reuse reuse = Reuse::kLikely, typename T, int n>
void Store(T* to, const Vector<T, n>& x) {
  auto* words = reinterpret_cast<typename Vector<T, n>::Word*>(to);
  for (int i = 0; i < x.kWords; ++i) {
    if constexpr (reuse == Reuse::kLikely) {
      words[i] = x.words[i];
    } else {
      __stcs(words + i, x.words[i]);
    }
  }
}

// Over aligned runs of so many lanes, a power of two. All of the warp must call it.
template <int lanes, typename T>
T SumOverLanes(T x) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

float Sigmoid(float x) { return FastSigmoid(x); }
double Sigmoid(double x) { return 1 / (1 + exp(-x)); }
