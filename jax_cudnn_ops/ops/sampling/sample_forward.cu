// A weighted sum of the pixels around each point.
#include "ops/sampling/sample.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    sample_forward(Tensor<const Image> x, Tensor<const Grid> grid, Tensor<Result> y) {
  const Sample sample(grid.data());
  sample.ForEachChannel([&](int channel) {
    Wide sums[kWidth] = {};
#pragma unroll
    for (int tap = 0; tap < kAllTaps; ++tap) {
      const auto values = sample.Read(x.data(), tap, channel);
      const Wide weight = sample.Weight(tap);
      for (int k = 0; k < kWidth; ++k) sums[k] += weight * Widen(values[k]);
    }
    Store(y + sample.InResult(channel), Pack<Result>(sums));
  });
}
