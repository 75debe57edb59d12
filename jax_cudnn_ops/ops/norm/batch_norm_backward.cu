// With `g` for the gradient before the relu: `dx = g * gain + (x - shift) * tilt + level`.
// Where the mask is false, only the first term counts.
#include "ops/norm/batch_norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    batch_norm_backward(Tensor<const T> x, Tensor<const T> dy, Tensor<const unsigned char> bits,
                        Tensor<const unsigned char> mask, Tensor<const Wide> shifts,
                        Tensor<const Wide> gains, Tensor<const Wide> tilts,
                        Tensor<const Wide> levels, Tensor<T> dx) {
  const auto shift = Own(shifts), gain = Own(gains), tilt = Own(tilts), level = Own(levels);
  struct Inputs {
    Pixel x, dy;
    unsigned passed, counted;
  };

  const auto fetch = [&](long long at) {
    return Inputs{Load<kWidth, Reuse::kNever>(x + at), Load<kWidth, Reuse::kNever>(dy + at),
                  ReadBits<kRelu>(bits, at), ReadBits<kHasMask, kMaskStride>(mask, at)};
  };

  ForEachPixel<Order::kForward>(fetch, [&](const Inputs& inputs, long long at) {
    Channels results;
    for (int i = 0; i < kWidth; ++i) {
      const Wide g = inputs.passed >> i & 1 ? Widen(inputs.dy[i]) : 0;
      const Wide distance = Widen(inputs.x[i]) - shift[i];
      results[i] = g * gain[i] + (inputs.counted >> i & 1 ? distance * tilt[i] + level[i] : 0);
      if (IsSpared(inputs.counted, i, distance)) results[i] = 0;
    }
    Store(dx + at, Pack<T>(results));
  });
}
