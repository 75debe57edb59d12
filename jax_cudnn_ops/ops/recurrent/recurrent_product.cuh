// A block's part of `w_hh`, held in its registers, times the vectors of kRows rows.
#include "ops/recurrent/recurrent.cuh"

constexpr bool kOnTensorCores = kHasTensorCores && (sizeof(T) == 2 || (sizeof(T) == 4 && !kExact));

template <typename U = T>
U AsOperand(Wide x) {
  if constexpr (kOnTensorCores && sizeof(U) == 4) {
    return RoundToTf32(x);
  } else {
    return Narrow<U>(x);
  }
}

// The vectors, in shared memory. The padding puts two rows on different banks.
template <int size>
struct alignas(16) Operands {
  T at[kRows][(size * sizeof(T) | 64) / sizeof(T)];
};

// The products, in shared memory.
template <int size>
struct alignas(16) Sums {
  Wide& operator()(int row, int i) { return at[row / 2][i][row % 2]; }

  Wide at[kRows / 2][size + 4][2];
};

// The matrix is (outputs, inputs). A warp holds tiles of 16 outputs, and each four lanes two of
// those, in chunks of 64 bytes.
template <int outputs, int inputs>
class Product {
 public:
  explicit Product(const T* matrix) {
#pragma unroll
    for (int i = 0; i < kTiles * kChunks * 2; ++i) {
      const int tile = i / (kChunks * 2), chunk = i / 2 % kChunks;
      const int output = HasTile(tile) ? Output(tile) + i % 2 : 0;
      Part& part = parts_[tile][chunk][i % 2];
      part = Load<kWidth>(matrix + output * inputs + Input(chunk));
      if constexpr (kOnTensorCores && sizeof(T) == 4) {
        T rounded[kWidth];
        for (int k = 0; k < kWidth; ++k) rounded[k] = AsOperand(Widen(part[k]));
        part = BitCast<Part>(rounded);
      }
    }
  }

  // Calls `put(row, output, sums)` with the sums of two adjacent rows and two adjacent outputs.
  template <typename Put>
  void operator()(const Operands<inputs>& vectors, Put put) const {
    if (!HasTile(0)) return;
    Wide sums[kTiles][4] = {};
    if constexpr (kOnTensorCores) {
      OnTensorCores(vectors, sums);
    } else {
      OnPlainCores(vectors, sums);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if (HasTile(tile) && 2 * Lane() < kRows)
        put(2 * Lane(), Output(tile), Pack<Wide>(sums[tile]));
    }
  }

 private:
  static constexpr int kWarps = kThreads / kWarp, kWidth = 16 / sizeof(T);
  static constexpr int kTiles = CeilDiv(outputs / 16, kWarps), kChunks = inputs / (4 * kWidth);
  using Part = Vector<T, kWidth>;

  static int Quad() { return threadIdx.x % kWarp / 4; }
  static int Lane() { return threadIdx.x % 4; }
  static int Input(int chunk) { return (4 * chunk + Lane()) * kWidth; }
  static int Output(int tile) { return 16 * (tile * kWarps + threadIdx.x / kWarp) + 2 * Quad(); }
  static bool HasTile(int tile) {
    return 16 * (tile + 1) * kWarps <= outputs || Output(tile) < outputs;
  }
  static const Part& Read(const Operands<inputs>& vectors, int row, int chunk) {
    return reinterpret_cast<const Part&>(vectors.at[row][Input(chunk)]);
  }

  // The order of the inputs within a chunk is free, as long as both factors agree on it.
  void OnTensorCores(const Operands<inputs>& vectors, Wide (&sums)[kTiles][4]) const {
    // Separate sums let products overlap that would otherwise wait for one another.
    constexpr int kChains = Least(CeilDiv(4, kTiles), 2 * kChunks);
    Wide chains[kTiles][kChains][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint4 x = Read(vectors, Quad() % kRows, chunk).words[0];
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int tile = i % kTiles, half = i / kTiles;
        const uint4 a = parts_[tile][chunk][0].words[0], b = parts_[tile][chunk][1].words[0];
        MultiplyAdd(T(), chains[tile][(2 * chunk + half) % kChains],
                    half ? uint4{a.z, b.z, a.w, b.w} : uint4{a.x, b.x, a.y, b.y},
                    half ? uint2{x.z, x.w} : uint2{x.x, x.y});
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      Wide& sum = sums[i / 4][i % 4] = chains[i / 4][0][i % 4];
      for (int chain = 1; chain < kChains; ++chain) sum += chains[i / 4][chain][i % 4];
    }
  }

  void OnPlainCores(const Operands<inputs>& vectors, Wide (&sums)[kTiles][4]) const {
#pragma unroll 1
    for (int pair = 0; pair < kRows / 2; ++pair) {
      Wide partial[kTiles][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const Part x[] = {Read(vectors, 2 * pair, chunk), Read(vectors, 2 * pair + 1, chunk)};
#pragma unroll
        for (int i = 0; i < 4 * kTiles; ++i) {
          const Part& w = parts_[i / 4][chunk][i / 2 % 2];
          for (int k = 0; k < kWidth; ++k)
            partial[i / 4][i % 4] += Widen(w[k]) * Widen(x[i % 2][k]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const Wide sum = SumOverLanes<4>(partial[i / 4][i % 4]);
        if (pair == Lane()) sums[i / 4][i % 4] = sum;
      }
    }
  }

  Part parts_[kTiles][kChunks][2];
};
