// Lays out each window along a row as the channels of one pixel, padded with zeros. With channels
// last, a window's elements are adjacent in the row.
#include "runtime/common.cuh"

// T, Index; kLines (all rows); in elements: kLength (a row), kWindow, kStride, kLow (the padding);
// kWindows (in a row), kChannels (of the result), kThreads
#include "constants"

constexpr int kWidth = 16 / sizeof(T);

extern "C" __global__ void __launch_bounds__(kThreads) unfold(Tensor<const T> x, Tensor<T> y) {
  const Index thread = Index(blockIdx.x) * kThreads + threadIdx.x;
  Index line = thread;
  const int channel = TakeDigit<kChannels / kWidth>(line) * kWidth;
  const int first = TakeDigit<kWindows>(line) * kStride - kLow + channel;
  if (line >= kLines) return;

  const T* const row = x + 1LL * line * kLength;
  T items[kWidth] = {};
  for (int i = 0; i < kWidth; ++i) {
    if (channel + i < kWindow && 0 <= first + i && first + i < kLength) items[i] = row[first + i];
  }
  Store(y + 1LL * thread * kWidth, BitCast<Vector<T, kWidth>>(items));
}
