// The convolution with what follows it, or its input's gradient. A thread takes one tile.
#include "ops/common/activations.cuh"

// What is added before the activation: nothing, a number for each channel, or one for each target.
enum class Addend { kNone, kBias, kResidual };

// kFirstAddend, kSecondAddend, kActivation, kCoef, kKeepsArgument (of the activation)
#include "ops/convolution/depthwise.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    depthwise_data(Tensor<const T> sources, Tensor<const T> kernel, Tensor<const T> first_addend,
                   Tensor<const T> second_addend, Tensor<T> targets, Tensor<T> arguments) {
  Index number = Index(blockIdx.x) * kThreads + threadIdx.x;
  const Index channel = kWidth * TakeDigit<kVectors>(number);
  if (number >= kTiles) return;

  Wide sums[kTileTargets][kWidth] = {};
#pragma unroll 1
  for (int turn = 0; turn < kChunks * kSummands; ++turn) {
    const Tile tile(number, turn / kSummands);
    const Index filter = channel * kSummands + turn % kSummands;
    Channels taps[kChunkTaps] = {};
#pragma unroll
    for (int tap = 0; tap < kChunkTaps; ++tap) {
      if (tile.HasTap(tap)) taps[tap] = Load<kWidth>(tile.Tap(kernel + filter, tap));
    }
    tile.ForEachProduct(sources + filter / kCopies, [&](int target, int tap, const Wide* source) {
      if (!tile.HasTap(tap)) return;  // A weight of zero would spread a NaN.
      for (int c = 0; c < kWidth; ++c) sums[target][c] += source[c] * Widen(taps[tap][c]);
    });
  }

  const Tile tile(number, 0);
#pragma unroll
  for (int target = 0; target < kTileTargets; ++target) {
    if (!tile.HasTarget(target)) continue;
    auto& sum = sums[target];
    const auto at = [&](auto tensor) { return tile.Target(tensor + channel, target); };
    const auto add = [&](Addend kind, Tensor<const T> addend) {
      if (kind == Addend::kNone) return;
      const Channels values = Load<kWidth>(kind == Addend::kBias ? addend + channel : at(addend));
      for (int c = 0; c < kWidth; ++c) sum[c] += Widen(values[c]);
    };
    add(kFirstAddend, first_addend);
    add(kSecondAddend, second_addend);
    if (kKeepsArgument) Store(at(arguments), Pack<T>(sum));
    for (int c = 0; c < kWidth; ++c) sum[c] = Activate<kActivation>(sum[c], Wide(kCoef)).value;
    Store(at(targets), Pack<T>(sum));
  }
}
