// A thread takes one window. In training, a max pool saves which tap held the first maximum.
#include "ops/pooling/pool.cuh"

// If there is none, any tap will do: the backward pass never visits padding.
template <typename A>
Index FirstTapInside(Index output) {
  return min(max(-Start<A>(output), Index(0)), Index(A::kWindow - 1));
}

extern "C" __global__ void __launch_bounds__(kThreads)
    pool_forward(Tensor<const T> x, Tensor<T> y, Tensor<unsigned char> residuals) {
  Index item = Index(blockIdx.x) * kThreads + threadIdx.x;
  const Index channel = kWidth * TakeDigit<kVectors>(item);
  const Point output = TakePoint<Z::kOutputs, Y::kOutputs, X::kOutputs>(item);
  if (item >= kBatch) return;

  Wide results[kWidth];
  int chosen[kWidth];
  for (int i = 0; i < kWidth; ++i) {
    results[i] = kIsMax ? -__int_as_float(0x7f800000) : 0;
    chosen[i] = TapNumber(
        {FirstTapInside<Z>(output.z), FirstTapInside<Y>(output.y), FirstTapInside<X>(output.x)});
  }
  const auto padding = Pack<T>(results);

#pragma unroll Unrolling(kTaps)
  for (int number = 0; number < kTaps; ++number) {
    const Point tap = TakePoint<Z::kWindow, Y::kWindow, X::kWindow>(+number);
    const Point pixel = {Start<Z>(output.z) + tap.z, Start<Y>(output.y) + tap.y,
                         Start<X>(output.x) + tap.x};
    auto values = padding;
    if (Inputs::Hold(pixel)) values = Load<kWidth>(x + Inputs::At(item, pixel, channel));
    for (int i = 0; i < kWidth; ++i) {
      const Wide value = Widen(values[i]);
      if (!kIsMax) {
        results[i] += value;
      } else if (!(value <= results[i]) && results[i] == results[i]) {  // NaN is the largest.
        results[i] = value;
        chosen[i] = number;
      }
    }
  }

  const Index at = Outputs::At(item, output, channel);
  if (!kIsMax) {
    const Wide factor = 1 / Divisor(output);
    for (int i = 0; i < kWidth; ++i) results[i] *= factor;
  }
  Store(y + at, Pack<T>(results));
  if (kIsMax && kTraining) {
    Tap taps[kWidth];
    for (int i = 0; i < kWidth; ++i) taps[i] = chosen[i];
    Store(reinterpret_cast<Tap*>(residuals.data()) + at, BitCast<Vector<Tap, kWidth>>(taps));
  }
}
