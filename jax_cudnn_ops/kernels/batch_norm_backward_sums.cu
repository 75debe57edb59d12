// With `g` for the gradient before the relu: each walker's sums of `g` and of `g * (x - mean)`.
#include "batch_norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    kernel(Tensor<const T> x, Tensor<const T> dy, Tensor<const unsigned char> mask,
           Tensor<const Wide> means, Tensor<Wide> gradient_sums, Tensor<Wide> product_sums) {
  const auto mean = Own(means);
  const auto fetch = [&](long long at) {
    return Saved::Read<Reuse::kLikely>(x.data(), dy.data(), mask.data(), at);
  };

  Channels sums = {}, products = {};
  ForEachPixel<Order::kReversed>(fetch, [&](const Saved& pixel, long long) {
    for (int i = 0; i < kWidth; ++i) {
      sums[i] += pixel.Gradient(i);
      products[i] += pixel.Gradient(i) * (Widen(pixel.x[i]) - mean[i]);
    }
  });

  SlabSums& shared = SharedMemory<SlabSums>();
  SumOverRows(shared, 0, sums, products);
  Report(shared, gradient_sums, product_sums);
}
