// Stands in for CUDA and for runtime/hardware.cuh, so that a kernel's own source runs on a CPU.
// Each thread of a cluster is a fiber, and gives way wherever it would wait.
#define HARDWARE_CUH_
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
static uint2 threadIdx, blockIdx;

namespace simulator {

constexpr int kStackBytes = 1 << 16, kSharedBytes = 48 << 10, kMostBlocks = 16, kMostWarps = 32;

struct Barrier {
  int waiting, round;
};

struct Block {
  alignas(16) char shared[kSharedBytes];
  Barrier all, warps[kMostWarps];
  unsigned char lanes[kMostWarps][32][32];
};

struct Fiber {
  jmp_buf resume;
  bool is_done;
};

static Block blocks[kMostBlocks];
static Barrier whole_cluster;
static Fiber* fibers;
static jmp_buf scheduler;
static int current, threads, cluster_size;
static long progress;
static void (*body)();

inline Block& Own() { return blocks[current / threads]; }

inline void Yield() {
  if (!_setjmp(fibers[current].resume)) _longjmp(scheduler, 1);
}

inline void Meet(Barrier& barrier, int count) {
  const int round = barrier.round;
  ++progress;
  if (++barrier.waiting == count) barrier = {0, round + 1};
  while (barrier.round == round) Yield();
}

inline void MeetWarp() { Meet(Own().warps[threadIdx.x / 32], 32); }

// Fills `all` with each lane's `own`.
template <typename T>
void Gather(const T& own, T (&all)[32]) {
  auto& lanes = Own().lanes[threadIdx.x / 32];
  memcpy(lanes[threadIdx.x % 32], &own, sizeof(T));
  MeetWarp();
  for (int lane = 0; lane < 32; ++lane) memcpy(&all[lane], lanes[lane], sizeof(T));
  MeetWarp();
}

inline void Live() {
  for (;;) {
    Yield();
    body();
    fibers[current].is_done = true;
    ++progress;
  }
}

inline void Spawn(char* stack) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, Live, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) inline void Resume() {
  if (!_setjmp(scheduler)) _longjmp(fibers[current].resume, 1);
}

// Returns false on a deadlock. Odd clusters take their threads in reverse, to show missing
// barriers.
inline bool RunCluster(unsigned first) {
  const int count = threads * cluster_size;
  for (int i = 0; i < count; ++i) fibers[i].is_done = false;
  for (int left = count; left > 0;) {
    const long before = progress;
    for (int i = 0; i < count; ++i) {
      current = first / cluster_size % 2 ? count - 1 - i : i;
      if (fibers[current].is_done) continue;
      threadIdx.x = current % threads;
      blockIdx.x = first + current / threads;
      Resume();
      left -= fibers[current].is_done;
    }
    if (progress == before) return false;
  }
  return true;
}

template <typename... Tensors>
bool Launch(void (*kernel)(Tensors...), void** pointers, int block_count, int thread_count,
            int cluster) {
  static decltype(kernel) function;
  static void** arguments;
  function = kernel, arguments = pointers, threads = thread_count, cluster_size = cluster;
  body = [] {
    struct Call {  // Braces keep the arguments in order.
      Call(Tensors... tensors) { function(tensors...); }
    };
    void** next = arguments;
    Call{Tensors{static_cast<decltype(Tensors::first)>(*next++), 0}...};
  };
  const int count = threads * cluster;
  fibers = static_cast<Fiber*>(malloc(count * sizeof(Fiber)));
  char* stacks = static_cast<char*>(malloc(size_t(count) * kStackBytes));
  for (current = 0; current < count; ++current) Spawn(stacks + size_t(current) * kStackBytes);
  bool is_done = true;
  for (int first = 0; is_done && first < block_count; first += cluster) {
    for (int i = 0; i < cluster; ++i) memset(blocks[i].shared, 0xff, kSharedBytes);  // NaN.
    is_done = RunCluster(first);
  }
  free(stacks);
  free(fibers);
  return is_done;
}

}  // namespace simulator

inline void __syncthreads() { simulator::Meet(simulator::Own().all, simulator::threads); }
inline void __syncwarp() { simulator::MeetWarp(); }
inline void SyncCluster() {
  simulator::Meet(simulator::whole_cluster, simulator::threads * simulator::cluster_size);
}

template <typename T>
T __shfl_xor_sync(unsigned, T x, int distance) {
  T all[32];
  simulator::Gather(x, all);
  return all[threadIdx.x % 32 ^ distance];
}

template <typename T>
T __shfl_sync(unsigned, T x, int lane) {
  T all[32];
  simulator::Gather(x, all);
  return all[lane & 31];
}

inline bool __any_sync(unsigned, bool predicate) {
  bool all[32];
  simulator::Gather(predicate, all);
  return memchr(all, true, sizeof(all));
}

constexpr bool kHasClusters = true;

// clang-format off
template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
template <typename T> T __ldg(const T* from) { return *from; }
template <typename T> T __ldcs(const T* from) { return *from; }
template <typename T> T __ldcg(const T* from) { return *from; }
template <typename T> T rsqrt(T x) { return 1 / sqrt(x); }
template <typename T> void __stcs(T* to, T x) { *to = x; }
// clang-format on

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __fdividef(float a, float b) { return a / b; }
template <typename T>
T atomicAdd(T* sum, T x) {
  return (*sum += x) - x;
}

struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};
struct Float8 {
  unsigned char bits;
};

inline int Widen(signed char x) { return x; }
inline float Widen(Float8 x) {
  const int exponent = x.bits >> 3 & 15, fraction = x.bits & 7;
  const float size =
      (x.bits & 127) == 127 ? NAN : ldexpf(fraction + 8 * !!exponent, max(exponent, 1) - 10);
  return x.bits >> 7 ? -size : size;
}
inline float Widen(BFloat16 x) { return __int_as_float(unsigned(x.bits) << 16); }
inline float Widen(Half x) {
  const int exponent = x.bits >> 10 & 31, fraction = x.bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                    : ldexpf(fraction + 1024 * !!exponent, max(exponent, 1) - 25);
  return x.bits >> 15 ? -size : size;
}

inline unsigned Round(BFloat16, float x) {
  const auto bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline unsigned Round(Half, float x) {
  if (x != x) return 0x7fff;
  const float size = fminf(fabsf(x), 65536);
  const int exponent = max(size ? ilogbf(size) : -14, -14);
  return !!signbit(x) << 15 | (((exponent + 14) << 10) + int(rintf(ldexpf(size, 10 - exponent))));
}
inline unsigned Round(signed char, float x) {
  return x != x ? 0 : int(rintf(fminf(fmaxf(x, -128), 127))) & 255;
}
inline unsigned Round(Float8, float x) {
  if (x != x) return 0x7f;
  const float size = fminf(fabsf(x), 448);
  const int exponent = max(size ? ilogbf(size) : -6, -6);
  return !!signbit(x) << 7 | (((exponent + 6) << 3) + int(rintf(ldexpf(size, 3 - exponent))));
}
template <typename T>
unsigned NarrowFour(T, const float* x) {
  unsigned four = 0;
  for (int i = 0; i < 4; ++i) four |= Round(T(), x[i]) << 8 * i;
  return four;
}
template <typename T>
void WidenFour(T, float* x, unsigned four) {
  for (int i = 0; i < 4; ++i) x[i] = Widen(reinterpret_cast<T*>(&four)[i]);
}
template <typename T>
unsigned NarrowPair(T, float low, float high) {
  return Round(T(), low) | Round(T(), high) << 16;
}

template <typename T>
T Larger(T a, T b) {
  return a > b || a != a ? a : b;
}
template <typename T>
float HalfOf(unsigned pair, int half) {
  return Widen(T{static_cast<unsigned short>(pair >> 16 * half)});
}
template <typename T>
unsigned LargerPair(T, unsigned a, unsigned b) {
  return NarrowPair(T(), Larger(HalfOf<T>(a, 0), HalfOf<T>(b, 0)),
                    Larger(HalfOf<T>(a, 1), HalfOf<T>(b, 1)));
}
template <typename T>
unsigned GreaterPair(T, unsigned a, unsigned b) {
  return (HalfOf<T>(a, 0) > HalfOf<T>(b, 0) ? 0xffff : 0) |
         (HalfOf<T>(a, 1) > HalfOf<T>(b, 1) ? 0xffff0000 : 0);
}
inline unsigned MaskIfTagged(unsigned tags, unsigned tag) {
  return ((tags & 0xffff) == tag ? 0xffff : 0) | (tags >> 16 == tag ? 0xffff0000 : 0);
}
inline void AddIfTagged(float* sums, const float* x, unsigned tags, unsigned tag) {
  if ((tags & 0xffff) == tag) sums[0] += x[0];
  if (tags >> 16 == tag) sums[1] += x[1];
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned digits) {
  const auto bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (digits >> 4 * i & 7) & 255) << 8 * i;
  return picked;
}

inline float FastSigmoid(float x) { return 1 / (1 + expf(-x)); }
inline float FastExp2(float x) { return exp2f(x); }
inline float FastDivide(float a, float b) { return a / b; }
inline float CoarseTanh(float x) { return tanhf(x); }
inline float RoundToTf32(float x) {
  return x != x ? x : __int_as_float((__builtin_bit_cast(unsigned, x) + 0x1000) & ~0x1fff);
}

template <typename Layout>
Layout& SharedMemory() {
  static_assert(sizeof(Layout) <= simulator::kSharedBytes);
  return *reinterpret_cast<Layout*>(simulator::Own().shared);
}

template <typename T>
T* Opaque(T* address) {
  return address;
}
inline void Settle(float&) {}
inline void PrefetchToL2(const void*) {}
inline int Increment(int* counter) { return (*counter)++; }
inline int ReadCount(const int* counter) { return *counter; }
inline void AwaitCount(const int* counter, int least) {
  while (*counter < least) simulator::Yield();
}
inline void Arrive(unsigned* counter) { ++*counter, ++simulator::progress; }
inline void AwaitArrivals(const unsigned* counter, unsigned least) {
  while (*counter < least) simulator::Yield();
}

template <typename T, int n>
void AddAtomically(T* sums, const T (&x)[n]) {
  for (int i = 0; i < n; ++i) sums[i] += x[i];
}

constexpr bool kHasTensorCores = true;

inline float Widen(float x);

template <typename T, typename Sum>
void MultiplyAdd(T, Sum (&c)[4], uint4 a, uint2 b) {
  constexpr int n = 4 / sizeof(T);
  struct Fragments {
    T a[4][n], b[2][n];
  } own, all[32];
  memcpy(own.a, &a, sizeof(a));
  memcpy(own.b, &b, sizeof(b));
  simulator::Gather(own, all);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    for (int word = 0; word < 8; ++word) {
      const T* row = all[lane / 4 * 4 + word % 4].a[word / 4 * 2 + i / 2];
      const T* column = all[(lane % 4 * 2 + i % 2) * 4 + word % 4].b[word / 4];
      for (int k = 0; k < n; ++k) c[i] += Widen(row[k]) * Widen(column[k]);
    }
  }
}

class Mailbox {
 public:
  void Open() { *this = {}; }
  void Expect(int bytes) { Count(bytes, true); }
  void Await(int delivery) {
    while (phase_ == (delivery & 1)) simulator::Yield();
  }
  void Send(int block, void* place, uint4 x) {
    *static_cast<uint4*>(Remote(place, block)) = x;
    static_cast<Mailbox*>(Remote(this, block))->Count(-int(sizeof(x)), false);
  }

 private:
  static void* Remote(void* place, int block) {
    return simulator::blocks[block].shared + (static_cast<char*>(place) - simulator::Own().shared);
  }
  void Count(int bytes, bool arrives) {
    ++simulator::progress;
    pending_ += bytes;
    has_arrived_ |= arrives;
    if (has_arrived_ && pending_ == 0) phase_ = !phase_, has_arrived_ = false;
  }

  int pending_;
  bool phase_, has_arrived_;
};
