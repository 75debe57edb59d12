// With `g` for the gradient before the relu: each split's sums of `g` and of `g * (x - shift)`.
// It is also the residual's gradient. With kHasAddend, that of `y` is `dy + addend`.
#include "ops/norm/batch_norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    batch_norm_backward_sums(Tensor<const T> x, Tensor<const T> dy,
                             Tensor<const unsigned char> bits, Tensor<const unsigned char> mask,
                             Tensor<const T> addend, Tensor<const Wide> shifts, Tensor<T> dresidual,
                             Tensor<Wide> gradient_sums, Tensor<Wide> product_sums) {
  const auto shift = Own(shifts);
  struct Inputs {
    Pixel x, dy;
    unsigned passed, counted;
    Pixel addend;
  };

  const auto fetch = [&](long long at) {
    constexpr Reuse kReuse = kHasResidual ? Reuse::kNever : Reuse::kLikely;
    Inputs inputs = {Load<kWidth>(x + at), Load<kWidth, kReuse>(dy + at), ReadBits<kRelu>(bits, at),
                     ReadBits<kHasMask, kMaskStride>(mask, at)};
    if (kHasAddend) inputs.addend = Load<kWidth, kReuse>(addend + at);
    return inputs;
  };

  Channels sums = {}, products = {};
  ForEachPixel<Order::kReversed>(fetch, [&](const Inputs& inputs, long long at) {
    Channels g;
    for (int i = 0; i < kWidth; ++i) {
      g[i] = Widen(inputs.dy[i]);
      if (kHasAddend) g[i] += Widen(inputs.addend[i]);
      if (!(inputs.passed >> i & 1)) g[i] = 0;
      const Wide distance = Widen(inputs.x[i]) - shift[i];
      if (IsSpared(inputs.counted, i, distance)) continue;
      sums[i] += g[i];
      products[i] += g[i] * distance;
    }
    if (kHasResidual) Store(dresidual + at, Pack<T>(g));
  });

  ChannelSums& shared = SharedMemory<ChannelSums>();
  SumOverRows(shared, sums, products);
  Report(shared, gradient_sums, product_sums);
}
