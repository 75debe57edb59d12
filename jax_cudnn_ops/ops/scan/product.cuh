// A block's part of a matrix, held in its registers, times the vectors of kRows rows.
#include "ops/scan/steps.cuh"

constexpr int kWarps = kThreads / kWarp;

// The matrix is (outputs, inputs). The warps form so many `splits`, which share the inputs. In
// each, a warp holds tiles of 16 outputs, and each four lanes two of those, in chunks of 64 bytes.
template <typename T, int outputs, int inputs, int splits, bool is_exact>
class Product {
 public:
  using Wide = WideOf<T>;
  static constexpr int kWidth = 16 / sizeof(T);
  using Part = Vector<T, kWidth>;

  static T AsOperand(Wide x) {
    if constexpr (kOnTensorCores && sizeof(T) == 4) {
      return RoundToTf32(x);
    } else {
      return Narrow<T>(x);
    }
  }

  // `matrices` holds those of all blocks.
  __forceinline__ void Start(const T* matrices, long long number) {
    const T* const matrix = matrices + number * outputs * inputs;
#pragma unroll
    for (int i = 0; i < kTiles * kChunks * 2; ++i) {
      const int tile = i / (kChunks * 2), chunk = i / 2 % kChunks;
      const int output = HasTile(tile) ? Output(tile) + i % 2 : 0;
      Part& part = parts_[tile][chunk][i % 2];
      part = Load<kWidth>(matrix + output * inputs + Input(chunk));
      if constexpr (kOnTensorCores && sizeof(T) == 4) {
        T rounded[kWidth];
        for (int k = 0; k < kWidth; ++k) rounded[k] = AsOperand(part[k]);
        part = BitCast<Part>(rounded);
      }
    }
  }

  // `read(row, input)` gives a `Part` of a vector. `put(split, row, output, sums)` takes the sums
  // of two adjacent rows and two adjacent outputs.
  template <typename Reader, typename Put>
  __forceinline__ void operator()(Reader read, Put put) const {
    if (!HasTile(0)) return;
#pragma unroll
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      const auto part = [&](int row, int chunk) { return read(first + row, Input(chunk)); };
      Wide sums[kTiles][4] = {};
      if constexpr (kOnTensorCores) {
        OnTensorCores(part, sums);
      } else {
        OnPlainCores(part, sums);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        if (HasTile(tile) && 2 * Lane() < kRowsAtOnce) {
          put(Split(), first + 2 * Lane(), Output(tile), Pack<Wide>(sums[tile]));
        }
      }
    }
  }

 private:
  static constexpr bool kOnTensorCores = kHasTensorCores && sizeof(T) <= 4 && !is_exact;
  static constexpr int kRowsAtOnce = Least(kRows, 8), kSplitWarps = kWarps / splits;
  static constexpr int kTiles = CeilDiv(outputs / 16, kSplitWarps);
  static constexpr int kChunks = inputs / (4 * kWidth * splits);

  static int Quad() { return threadIdx.x % kWarp / 4; }
  static int Lane() { return threadIdx.x % 4; }
  static int Split() { return splits > 1 ? threadIdx.x / kWarp / kSplitWarps : 0; }
  static int Input(int chunk) { return (4 * (Split() * kChunks + chunk) + Lane()) * kWidth; }
  static int Output(int tile) {
    return 16 * (tile * kSplitWarps + threadIdx.x / kWarp % kSplitWarps) + 2 * Quad();
  }
  static bool HasTile(int tile) {
    return 16 * (tile + 1) * kSplitWarps <= outputs || Output(tile) < outputs;
  }

  // The order of the inputs within a chunk is free, as long as both factors agree on it.
  template <typename Reader>
  __forceinline__ void OnTensorCores(Reader read, Wide (&sums)[kTiles][4]) const {
    // Separate sums let products overlap that would otherwise wait for one another.
    constexpr int kChains = Least(CeilDiv(4, kTiles), 2 * kChunks);
    Wide chains[kTiles][kChains][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint4 x = read(Quad() % kRowsAtOnce, chunk).words[0];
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

  template <typename Reader>
  __forceinline__ void OnPlainCores(Reader read, Wide (&sums)[kTiles][4]) const {
#pragma unroll 1
    for (int pair = 0; pair < kRowsAtOnce / 2; ++pair) {
      Wide partial[kTiles][4] = {};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const Part x[] = {read(2 * pair, chunk), read(2 * pair + 1, chunk)};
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
