// Normalises anew the rows whose mean is far from zero for their spread. cuDNN's mean is off by
// several of its last digits, and dividing by a small deviation makes that large.
//
// A warp takes one row, and returns at once unless it is such a row.
#include "runtime/common.cuh"

// T; kRows, kChannels, kEpsilon, kThreads
#include "constants"

constexpr float kFar = 16;  // Deviations.

extern "C" __global__ void __launch_bounds__(kThreads)
    layer_norm_redo(Tensor<const T> all_x, Tensor<const float> scale, Tensor<const float> bias,
                    Tensor<T> all_y, Tensor<float> means, Tensor<float> inverses) {
  const long long row = (1LL * blockIdx.x * kThreads + threadIdx.x) / kWarp;
  if (row >= kRows) return;
  const float shift = means[row];
  if (!(fabs(shift) * inverses[row] > kFar)) return;
  const T* const x = all_x + row * kChannels;
  const int lane = threadIdx.x % kWarp;

  float sum = 0, squares = 0;
  for (long long i = lane; i < kChannels; i += kWarp) sum += Widen(x[i]) - shift;
  const float offset = SumOverLanes<kWarp>(sum) / kChannels;
  const auto centred = [&](long long i) { return Widen(x[i]) - shift - offset; };
  for (long long i = lane; i < kChannels; i += kWarp) squares += centred(i) * centred(i);
  const float inverse = 1 / sqrt(SumOverLanes<kWarp>(squares) / kChannels + float(kEpsilon));

  for (long long i = lane; i < kChannels; i += kWarp) {
    all_y[row * kChannels + i] = Narrow<T>(centred(i) * inverse * scale[i] + bias[i]);
  }
  if (lane == 0) means[row] = shift + offset, inverses[row] = inverse;
}
