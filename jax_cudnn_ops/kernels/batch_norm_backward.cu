// With `g` for the gradient before the relu, which is the residual's: `dx = g * gain + (x - mean) *
// tilt + level`.
#include "batch_norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    kernel(Tensor<const T> x, Tensor<const T> dy, Tensor<const unsigned char> mask,
           Tensor<const Wide> means, Tensor<const Wide> gains, Tensor<const Wide> tilts,
           Tensor<const Wide> levels, Tensor<T> dx, Tensor<T> dresidual) {
  const auto mean = Own(means), gain = Own(gains), tilt = Own(tilts), level = Own(levels);
  const auto fetch = [&](long long at) {
    return Saved::Read<Reuse::kNever>(x.data(), dy.data(), mask.data(), at);
  };

  ForEachPixel<Order::kForward>(fetch, [&](const Saved& pixel, long long at) {
    Channels g, results;
    for (int i = 0; i < kWidth; ++i) {
      g[i] = pixel.Gradient(i);
      results[i] = g[i] * gain[i] + ((Widen(pixel.x[i]) - mean[i]) * tilt[i] + level[i]);
    }
    Store(dx + at, Pack<T>(results));
    if (kHasResidual) Store<Reuse::kNever>(dresidual + at, Pack<T>(g));
  });
}
