// With `g` for the gradient before the activation and `d` for `x - shift`, a tile's two sums are of
// `g` and of `g * d`. The gradient of `x` is then `g * gain + d * tilt + level`.
#include "ops/norm/group_norm.cuh"

struct Correction {
  Wide tilt, level;
};

// `dscale` and `dbias` are each item's own: (batch, channels).
extern "C" __global__ void __launch_bounds__(kThreads, 2)
    group_norm_backward(Tensor<const T> x, Tensor<const Wide> scale, Tensor<const Wide> bias,
                        Tensor<const Wide> residuals, Tensor<const T> dy, Tensor<T> dx,
                        Tensor<Wide> dscale, Tensor<Wide> dbias, Tensor<Wide> merged,
                        Tensor<int> counters, Tensor<Wide> scratch) {
  Shared& shared = SharedMemory<Shared>();
  const auto* const statistics = reinterpret_cast<const Statistics*>(residuals.data());
  auto* const corrections = reinterpret_cast<Correction*>(merged.data());
  Pixels pixels[2];

  const auto d_and_g = [&](const Affine& affine, int pixel, int i) {
    struct {
      Wide d, g;
    } found;
    found.d = Widen(pixels[0][pixel][i]) - affine.shift[i];
    found.g = Widen(pixels[1][pixel][i]) * affine.Activated(i, found.d).slope;
    return found;
  };

  const auto sum = [&](const Tile& tile) {
    const Affine affine(tile, statistics, scale.data(), bias.data());
    Channels sums = {}, products = {};
    tile.ForEachPixel([&](int pixel, long long) {
      for (int i = 0; i < kWidth; ++i) {
        const auto [d, g] = d_and_g(affine, pixel, i);
        sums[i] += g;
        products[i] += g * d;
      }
    });
    SumOverRows(shared, 0, sums, products);
  };

  const auto merge = [&](const Tile& tile, const TileSums* tiles) {
    Channels sums = {}, products = {};
    ForEachTile([&](int index) {
      const auto first = tiles[index].Read(0), second = tiles[index].Read(1);
      for (int i = 0; i < kWidth; ++i) {
        sums[i] += first[i];
        products[i] += second[i];
      }
    });
    SumOverRows(shared, 0, sums, products);
    for (int channel = threadIdx.x; channel < kTileChannels; channel += kThreads) {
      const Statistics group = statistics[tile.FirstGroup() + channel / kGroupSize];
      Wide &sum = shared.sums[0][channel], &product = shared.sums[1][channel];
      product = (product - group.offset * sum) * group.inverse_deviation;
      dbias[1LL * tile.part * kTileChannels + channel] = sum;
      dscale[1LL * tile.part * kTileChannels + channel] = product;
      sum *= scale[tile.first_channel + channel];
      product *= scale[tile.first_channel + channel];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < kTileChannels / kGroupSize; i += kThreads) {
      const Statistics group = statistics[tile.FirstGroup() + i];
      const Wide inverse = group.inverse_deviation;
      const Wide tilt = -GroupMean(shared, 1, i) * inverse * inverse;
      corrections[tile.FirstGroup() + i] = {
          tilt, -GroupMean(shared, 0, i) * inverse - group.offset * tilt};
    }
  };

  const auto apply = [&](const Tile& tile) {
    const Affine affine(tile, statistics, scale.data(), bias.data());
    Correction own[kWidth];
    for (int i = 0; i < kWidth; ++i) own[i] = corrections[tile.Group(i)];
    tile.ForEachPixel([&](int pixel, long long at) {
      Channels results;
      for (int i = 0; i < kWidth; ++i) {
        const auto [d, g] = d_and_g(affine, pixel, i);
        results[i] = g * affine.gain[i] + (d * own[i].tilt + own[i].level);
      }
      Store<Reuse::kNever>(dx + at, Pack<T>(results));
    });
  };

  InTwoPasses(shared, counters.data(), scratch.data(), {x.data(), dy.data()}, pixels, sum, merge,
              apply);
}
