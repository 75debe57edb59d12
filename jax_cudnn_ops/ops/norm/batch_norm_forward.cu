// `y = relu((x - shift) * gain + lift + residual)`, clipped to a kCeiling other than zero.
// If kKeepsBits, a bit says where the slope is one.
#include "ops/norm/batch_norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    batch_norm_forward(Tensor<const T> x, Tensor<const T> residual, Tensor<const Wide> shifts,
                       Tensor<const Wide> gains, Tensor<const Wide> lifts, Tensor<T> y,
                       Tensor<unsigned char> bits) {
  const auto shift = Own(shifts), gain = Own(gains), lift = Own(lifts);
  struct Inputs {
    Pixel x, residual;
  };

  const auto fetch = [&](long long at) {
    Inputs inputs = {Load<kWidth, Reuse::kNever>(x + at)};
    if (kHasResidual) inputs.residual = Load<kWidth, Reuse::kNever>(residual + at);
    return inputs;
  };

  ForEachPixel<Order::kForward>(fetch, [&](const Inputs& inputs, long long at) {
    Channels results;
    unsigned passed = 0;
    for (int i = 0; i < kWidth; ++i) {
      results[i] = (Widen(inputs.x[i]) - shift[i]) * gain[i] + lift[i];
      if (kHasResidual) results[i] += Widen(inputs.residual[i]);
      if (kRelu && results[i] < 0) results[i] = 0;
      const bool is_clipped = kCeiling > 0 && results[i] >= Wide(kCeiling);
      if (is_clipped) results[i] = kCeiling;
      passed |= (results[i] > 0 && !is_clipped) << i;
    }
    Store(y + at, Pack<T>(results));
    if (kKeepsBits) bits[at / kWidth] = passed;
  });
}
