// The filter's gradient, as kSplits partial sums. A block takes kLanes vectors of channels, one
// chunk of taps and every kSplits-th run of tiles. All sums have a fixed order.
#include "ops/convolution/depthwise.cuh"

// kLanes, kSplits
constexpr int kRows = kThreads / kLanes;
constexpr int kSharedTaps = Least(kChunkTaps, (32 << 10) / (kThreads * kWidth * sizeof(Wide)));

struct Sums {
  Wide at[kSharedTaps][kRows][kLanes * kWidth];
};

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    depthwise_filter(Tensor<const T> x, Tensor<const T> dy, Tensor<Wide> partial_sums) {
  int split = blockIdx.x, row = threadIdx.x;
  const int first_channel = TakeDigit<CeilDiv(kVectors, kLanes)>(split) * kLanes * kWidth;
  const int chunk = TakeDigit<kChunks>(split), lane = TakeDigit<kLanes>(row);
  const int channel = first_channel + lane * kWidth;

  Wide sums[kChunkTaps][kWidth] = {};
  const Index end = channel < kChannels ? kTiles : 0;
#pragma unroll 1
  for (Index number = split * kRows + row; number < end; number += kSplits * kRows) {
    const Tile tile(number, chunk);
    Channels targets[kTileTargets] = {};
#pragma unroll
    for (int target = 0; target < kTileTargets; ++target) {
      if (tile.HasTarget(target)) targets[target] = Load<kWidth>(tile.Target(dy + channel, target));
    }
    tile.ForEachProduct(x + channel / kCopies, [&](int target, int tap, const Wide* source) {
      if (!tile.HasTarget(target)) return;  // A cotangent of zero would spread a NaN.
      for (int c = 0; c < kWidth; ++c) sums[tap][c] += source[c] * Widen(targets[target][c]);
    });
  }

  const Tile tile(0, chunk);
  Wide* result = partial_sums + split * (Z::kWindow * Y::kWindow * X::kWindow * kChannels);
  auto& shared = SharedMemory<Sums>().at;
#pragma unroll
  for (int first = 0; first < kChunkTaps; first += kSharedTaps) {
    const int count = Least(kSharedTaps, kChunkTaps - first);
    if (first > 0) __syncthreads();
#pragma unroll
    for (int tap = 0; tap < count; ++tap) {
      for (int c = 0; c < kWidth; ++c) shared[tap][row][lane * kWidth + c] = sums[first + tap][c];
    }
    __syncthreads();
    for (int item = threadIdx.x; item < count * kLanes * kWidth; item += kThreads) {
      int tap = item;
      const int c = TakeDigit<kLanes * kWidth>(tap);
      if (first_channel + c >= kChannels || !tile.HasTap(first + tap)) continue;
      Wide total = 0;
      for (int i = 0; i < kRows; ++i) total += shared[tap][i][c];
      tile.Tap(result, first + tap)[first_channel + c] = total;
    }
  }
}
