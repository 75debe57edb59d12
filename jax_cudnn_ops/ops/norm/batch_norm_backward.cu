// With `g` for the gradient before the relu: `dx = g * gain + (x - mean) * tilt + level`.
#include "ops/norm/batch_norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    batch_norm_backward(Tensor<const T> x, Tensor<const T> dy, Tensor<const unsigned char> mask,
                        Tensor<const Wide> means, Tensor<const Wide> gains,
                        Tensor<const Wide> tilts, Tensor<const Wide> levels, Tensor<T> dx) {
  const auto mean = Own(means), gain = Own(gains), tilt = Own(tilts), level = Own(levels);
  struct Inputs {
    Pixel x, dy;
    unsigned passed;
  };

  const auto fetch = [&](long long at) {
    return Inputs{Load<kWidth, Reuse::kNever>(x + at), Load<kWidth, Reuse::kNever>(dy + at),
                  ReadMask(mask, at)};
  };

  ForEachPixel<Order::kForward>(fetch, [&](const Inputs& inputs, long long at) {
    Channels results;
    for (int i = 0; i < kWidth; ++i) {
      const Wide g = inputs.passed >> i & 1 ? Widen(inputs.dy[i]) : 0;
      results[i] = g * gain[i] + ((Widen(inputs.x[i]) - mean[i]) * tilt[i] + level[i]);
    }
    Store(dx + at, Pack<T>(results));
  });
}
