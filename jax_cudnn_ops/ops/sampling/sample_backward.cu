// Both gradients in one pass. That of the image starts as zeros, and is added to atomically.
#include "ops/sampling/sample.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    sample_backward(Tensor<const Image> x, Tensor<const Grid> grid, Tensor<const Result> dy,
                    Tensor<Wide> dx, Tensor<Grid> dgrid) {
  const Sample sample(grid.data());

  Wide along[kRank] = {};
  sample.ForEachChannel([&](int channel) {
    const auto seeds = Load<kWidth>(dy + sample.InResult(channel));
#pragma unroll
    for (int tap = 0; tap < kAllTaps * kWantsGrid; ++tap) {
      const auto values = sample.Read(x.data(), tap, channel);
      Wide dot = 0;
      for (int k = 0; k < kWidth; ++k) dot += Widen(seeds[k]) * Wide(Widen(values[k]));
      for (int axis = 0; axis < kRank; ++axis) along[axis] += dot * sample.Weight(tap, axis);
    }
#pragma unroll
    for (int tap = 0; tap < kAllTaps * kWantsImage; ++tap) {
      Wide terms[kWidth];
      for (int k = 0; k < kWidth; ++k) terms[k] = Widen(seeds[k]) * sample.Weight(tap);
      if (sample.IsInside(tap)) AddAtomically(dx + sample.InImage(tap, channel), terms);
    }
  });

  if constexpr (kWantsGrid) {
    for (Wide& sum : along) sum = kMode == Mode::kNearest ? 0 : SumOverLanes<kLanes>(sum);
    if (sample.is_real && threadIdx.x % kLanes == 0) {
      Store(dgrid + kRank * sample.point, Pack<Grid>(along));
    }
  }
}
