// Each split's count, a shift near its mean, and the sums of its distances from that shift and of
// their squares. So the variance never comes from a difference of large numbers.
#include "ops/norm/batch_norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    batch_norm_forward_sums(Tensor<const T> x, Tensor<const unsigned char> mask,
                            Tensor<Wide> counts, Tensor<Wide> shifts, Tensor<Wide> distances,
                            Tensor<Wide> squared_distances) {
  ChannelSums& shared = SharedMemory<ChannelSums>();

  struct Inputs {
    Pixel x;
    unsigned counted;
  };

  const auto fetch = [&](long long at) {
    return Inputs{Load<kWidth>(x + at), ReadBits<kHasMask, kMaskStride>(mask, at)};
  };

  // A thread has few elements, so it can measure them from the first.
  Channels own = {}, sums = {}, squares = {};
  int count[kWidth] = {};
  ForEachPixel<Order::kReversed>(fetch, [&](const Inputs& inputs, long long) {
    for (int i = 0; i < kWidth; ++i) {
      if (!(inputs.counted >> i & 1)) continue;
      if (count[i]++ == 0) own[i] = Widen(inputs.x[i]);
      const Wide distance = Widen(inputs.x[i]) - own[i];
      sums[i] += distance;
      squares[i] += distance * distance;
    }
  });

  Channels ones, totals;
  for (int i = 0; i < kWidth; ++i) ones[i] = count[i], totals[i] = ones[i] * own[i] + sums[i];
  SumOverRows(shared, ones, totals);
  for (int i = threadIdx.x; i < kTileChannels; i += kThreads) {
    shared.sums[1][i] /= max(shared.sums[0][i], Wide(1));
  }
  __syncthreads();
  Report(shared, counts, shifts);
  for (int i = 0; i < kWidth; ++i) {
    const Wide move = count[i] ? own[i] - shared.sums[1][Column() + i] : 0;
    squares[i] += move * (2 * sums[i] + ones[i] * move);
    sums[i] += ones[i] * move;
  }
  SumOverRows(shared, sums, squares);
  Report(shared, distances, squared_distances);
}
