// Both gradients in one pass. That of the image starts as zeros, and is added to atomically.
#include "ops/sampling/sample.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    sample_backward(Tensor<const Image> x, Tensor<const Grid> grid, Tensor<const Result> dy,
                    Tensor<Wide> dx, Tensor<Grid> dgrid) {
  const Sample sample(grid.data());
  const auto& rows = sample.rows;
  const auto& columns = sample.columns;

  Wide along[2] = {};
  sample.ForEachChannel([&](int channel) {
    const auto seeds = Load<kWidth>(dy + sample.InResult(channel));
#pragma unroll
    for (int tap = 0; tap < kTaps * kTaps * kWantsGrid; ++tap) {
      const int i = tap / kTaps, j = tap % kTaps;
      const auto values = sample.Read(x.data(), i, j, channel);
      Wide dot = 0;
      for (int k = 0; k < kWidth; ++k) dot += Widen(seeds[k]) * Wide(Widen(values[k]));
      along[0] += dot * (rows.weights[i] * columns.slopes[j]);
      along[1] += dot * (rows.slopes[i] * columns.weights[j]);
    }
#pragma unroll
    for (int tap = 0; tap < kTaps * kTaps * kWantsImage; ++tap) {
      const int i = tap / kTaps, j = tap % kTaps;
      Wide terms[kWidth];
      for (int k = 0; k < kWidth; ++k) {
        terms[k] = Widen(seeds[k]) * (rows.weights[i] * columns.weights[j]);
      }
      if (sample.IsInside(i, j)) AddAtomically(dx + sample.InImage(i, j, channel), terms);
    }
  });

  if constexpr (kWantsGrid) {
    for (Wide& sum : along) sum = kMode == Mode::kNearest ? 0 : SumOverLanes<kLanes>(sum);
    if (sample.is_real && threadIdx.x % kLanes == 0) {
      Store(dgrid + 2 * sample.point, Pack<Grid>(along));
    }
  }
}
