// All the inline PTX, with a fallback for most instructions that some GPUs lack.
// tests/support/simulator.h stands in for this file on a CPU.
#ifndef HARDWARE_CUH_
#define HARDWARE_CUH_

struct Half {
  unsigned short bits;
};

struct BFloat16 {
  unsigned short bits;
};

struct Float8 {
  unsigned char bits;
};

float Widen(Half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

float Widen(BFloat16 x) {
  float y;
  asm("mov.b32 %0, {0, %1};" : "=f"(y) : "h"(x.bits));
  return y;
}

// Rounds two numbers, `low` into the low bits. A pair costs less than one alone.
unsigned NarrowPair(Half, float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

unsigned NarrowPair(BFloat16, float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  const auto round = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

// Unlike `fmax`, it keeps a NaN.
template <typename T>
T Larger(T a, T b) {
  if constexpr (__CUDA_ARCH__ >= 800 && sizeof(T) == 4) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  } else {
    return a > b || a != a ? a : b;
  }
}

// `Larger`, and `a > b` as a mask, for each half of two pairs.
#define DEFINE_PAIR_ORDER(T, type, first_to_compare)                 \
  inline unsigned LargerPair(T, unsigned a, unsigned b) {            \
    if constexpr (__CUDA_ARCH__ >= 800) {                            \
      asm("max.NaN." type " %0, %0, %1;" : "+r"(a) : "r"(b));        \
      return a;                                                      \
    }                                                                \
    return NarrowPair(T(), Larger(HalfOf<T>(a, 0), HalfOf<T>(b, 0)), \
                      Larger(HalfOf<T>(a, 1), HalfOf<T>(b, 1)));     \
  }                                                                  \
  inline unsigned GreaterPair(T, unsigned a, unsigned b) {           \
    if constexpr (__CUDA_ARCH__ >= first_to_compare) {               \
      asm("set.gt.u32." type " %0, %0, %1;" : "+r"(a) : "r"(b));     \
      return a;                                                      \
    }                                                                \
    return (HalfOf<T>(a, 0) > HalfOf<T>(b, 0) ? 0xffff : 0) |        \
           (HalfOf<T>(a, 1) > HalfOf<T>(b, 1) ? 0xffff0000 : 0);     \
  }
template <typename T>
float HalfOf(unsigned pair, int half) {
  return Widen(T{static_cast<unsigned short>(pair >> 16 * half)});
}
template <>
inline float HalfOf<BFloat16>(unsigned pair, int half) {
  return __uint_as_float(half ? pair & 0xffff0000 : pair << 16);
}
DEFINE_PAIR_ORDER(Half, "f16x2", 530)
DEFINE_PAIR_ORDER(BFloat16, "bf16x2", 900)

// A mask of the halves of `tags` that are `tag`. All are under 2^14.
inline unsigned MaskIfTagged(unsigned tags, unsigned tag) {
#if __CUDA_ARCH__ >= 530
  asm("set.eq.u32.f16x2 %0, %0, %1;" : "+r"(tags) : "r"(tag * 0x10001));
  return tags;
#else
  return ((tags & 0xffff) == tag ? 0xffff : 0) | (tags >> 16 == tag ? 0xffff0000 : 0);
#endif
}

// Adds each of two numbers to its sum if its half of `tags` is `tag`, which is under 2^14. One
// instruction compares both.
inline void AddIfTagged(float* sums, const float* x, unsigned tags, unsigned tag) {
#if __CUDA_ARCH__ >= 530
  asm("{.reg .pred p, q; setp.eq.f16x2 p|q, %4, %5; @p add.f32 %0, %0, %2; @q add.f32 %1, %1, %3;}"
      : "+f"(sums[0]), "+f"(sums[1])
      : "f"(x[0]), "f"(x[1]), "r"(tags), "r"(tag * 0x10001));
#else
  if ((tags & 0xffff) == tag) sums[0] += x[0];
  if (tags >> 16 == tag) sums[1] += x[1];
#endif
}

// Good to six digits.
float FastSigmoid(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * -1.442695041f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(1 + y));
  return y;
}

// Good to about 2^-22, and takes subnormal numbers for zero.
inline float FastExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Good to two units in the last place, as XLA's own is, and with no branch.
inline float FastDivide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Good to 11 bits, as TF32 is.
float CoarseTanh(float x) {
#if __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

template <typename Layout>
Layout& SharedMemory() {
  __shared__ Layout memory;
  return memory;
}

// Keeps an address in registers, where the compiler would work it out again at each use.
template <typename T>
T* Opaque(T* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Has a number computed by now, where the compiler would put that off until its first use.
inline void Settle(float& x) { asm volatile("" : "+f"(x)); }

void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// These three order the accesses around them for the whole GPU.
int Increment(int* counter) {
  int old;
  asm volatile("atom.acq_rel.gpu.add.s32 %0, [%1], 1;" : "=r"(old) : "l"(counter) : "memory");
  return old;
}

int ReadCount(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

void AwaitCount(const int* counter, int least) {
  while (ReadCount(counter) < least) __nanosleep(100);
}

// The same for blocks that all run at once, and wait only briefly. The count may wrap around.
inline void Arrive(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(__cvta_generic_to_global(counter))
               : "memory");
}

inline void AwaitArrivals(const unsigned* counter, unsigned least) {
  for (unsigned count = least - 1; int(count - least) < 0;) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(count)
                 : "l"(__cvta_generic_to_global(counter))
                 : "memory");
  }
}

template <typename T, int n>
void AddAtomically(T* sums, const T (&x)[n]) {
  if constexpr (__CUDA_ARCH__ >= 900 && sizeof(T) == 4 && n == 4) {
    asm volatile(
        "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(sums)),
        "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  } else {
    for (int i = 0; i < n; ++i) atomicAdd(sums + i, x[i]);
  }
}

// The tensor cores' `c += a * b`, for `a` of 16 rows of 32 bytes and `b` of 8 columns.
// A float means TF32.
constexpr bool kHasTensorCores = __CUDA_ARCH__ >= 800;

#define DEFINE_MULTIPLY_ADD(T, shape, type)                                    \
  inline void MultiplyAdd(T, float (&c)[4], uint4 a, uint2 b) {                \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));         \
  }
DEFINE_MULTIPLY_ADD(Half, "m16n8k16", "f16")
DEFINE_MULTIPLY_ADD(BFloat16, "m16n8k16", "bf16")
DEFINE_MULTIPLY_ADD(float, "m16n8k8", "tf32")

// The eight-bit instructions have no fallback. Those for FP8 need compute capability 8.9.
inline void MultiplyAdd(signed char, int (&c)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Rounds four numbers to even and saturates them, the first into the low byte.
inline unsigned NarrowFour(signed char, const float* x) {
  unsigned four = 0;
  for (int i = 2; i >= 0; i -= 2) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;"
        : "+r"(four)
        : "r"(__float2int_rn(x[i])), "r"(__float2int_rn(x[i + 1])));
  }
  return four;
}

inline unsigned NarrowFour(Float8, const float* x) {
  unsigned short pairs[2];
  for (int i = 0; i < 2; ++i) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;"
        : "=h"(pairs[i])
        : "f"(x[2 * i]), "f"(x[2 * i + 1]));
  }
  return pairs[0] | unsigned(pairs[1]) << 16;
}

// Each byte becomes the last bits of 2^23, which is quicker than a conversion.
inline void WidenFour(signed char, float* x, unsigned four) {
  for (int i = 0; i < 4; ++i) {
    x[i] = __uint_as_float(__byte_perm(four ^ 0x80808080, 0x4b000000, 0x7650 + i)) - 0x800080;
  }
}

inline uint2 ToHalves(Float8, unsigned four) {
  uint2 pairs;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
  return pairs;
}

inline void WidenFour(Float8, float* x, unsigned four) {
  const uint2 pairs = ToHalves(Float8(), four);
  for (int i = 0; i < 4; ++i) x[i] = HalfOf<Half>(i < 2 ? pairs.x : pairs.y, i % 2);
}

// Hopper runs this size of FP8 product in float16 too, but with more steps and registers.
inline void MultiplyAdd(Float8 type, float (&c)[4], uint4 a, uint2 b) {
  for (int half = 0; half < 2; ++half) {
    const uint2 upper = ToHalves(type, half ? a.z : a.x), lower = ToHalves(type, half ? a.w : a.y);
    MultiplyAdd(Half(), c, {upper.x, lower.x, upper.y, lower.y}, ToHalves(type, half ? b.y : b.x));
  }
}

// The tensor cores themselves would truncate.
inline float RoundToTf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

// The rest needs them.
constexpr bool kHasClusters = __CUDA_ARCH__ >= 900;

inline void SyncCluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Lies in shared memory, and counts the bytes that other blocks of the cluster write there.
class Mailbox {
 public:
  // One thread calls it, and then all call `SyncCluster`.
  void Open() {
    asm volatile(
        "mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(Local(this))
        : "memory");
  }

  // One thread calls it for each delivery.
  void Expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(Local(this)), "r"(bytes)
                 : "memory");
  }

  void Await(int delivery) {
    asm volatile(
        "{.reg .pred done; retry: "
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra retry;}" ::"r"(Local(this)),
        "r"(delivery & 1)
        : "memory");
  }

  // Writes to the given block's copy of `place`, and tells its copy of this mailbox.
  void Send(int block, void* place, uint4 x) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        "[%0], {%2, %3, %4, %5}, [%1];" ::"r"(Remote(place, block)),
        "r"(Remote(this, block)), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
        : "memory");
  }

 private:
  static unsigned Local(const void* place) { return __cvta_generic_to_shared(place); }

  static unsigned Remote(const void* place, int block) {
    unsigned address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(Local(place)), "r"(block));
    return address;
  }

  unsigned long long state_;
};

#endif  // HARDWARE_CUH_
