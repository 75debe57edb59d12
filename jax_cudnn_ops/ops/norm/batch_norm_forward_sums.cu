// Each split's count, a shift near its mean, and the sums of its distances from that shift and of
// their squares. So the variance never comes from a difference of large numbers.
#include "ops/norm/batch_norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    batch_norm_forward_sums(Tensor<const T> x, Tensor<Wide> counts, Tensor<Wide> shifts,
                            Tensor<Wide> distances, Tensor<Wide> squared_distances) {
  ChannelSums& shared = SharedMemory<ChannelSums>();

  // A thread has few elements, so it can measure them from the first.
  Channels own = {}, sums = {}, squares = {};
  int count = 0;
  ForEachPixel<Order::kReversed>([&](long long at) { return Load<kWidth>(x + at); },
                                 [&](const Pixel& pixel, long long) {
                                   for (int i = 0; i < kWidth; ++i) {
                                     if (count == 0) own[i] = Widen(pixel[i]);
                                     const Wide distance = Widen(pixel[i]) - own[i];
                                     sums[i] += distance;
                                     squares[i] += distance * distance;
                                   }
                                   ++count;
                                 });

  Channels ones, totals;
  for (int i = 0; i < kWidth; ++i) ones[i] = count, totals[i] = count * own[i] + sums[i];
  SumOverRows(shared, 0, ones, totals);
  for (int i = threadIdx.x; i < kTileChannels; i += kThreads)
    shared.sums[1][i] /= shared.sums[0][i];
  __syncthreads();
  Report(shared, counts, shifts);
  for (int i = 0; i < kWidth; ++i) {
    const Wide move = count ? own[i] - shared.sums[1][Column() + i] : 0;
    squares[i] += move * (2 * sums[i] + count * move);
    sums[i] += count * move;
  }
  SumOverRows(shared, 0, sums, squares);
  Report(shared, distances, squared_distances);
}
