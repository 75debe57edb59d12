// A tile reports its mean, and the sum of its squared distances from that. So the variance never
// comes from a difference of large numbers, and constant data has exactly its own mean.
#include "ops/norm/group_norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 3)
    group_norm_forward(Tensor<const T> x, Tensor<const Wide> scale, Tensor<const Wide> bias,
                       Tensor<T> y, Tensor<Wide> residuals, Tensor<int> counters,
                       Tensor<Wide> scratch) {
  Shared& shared = SharedMemory<Shared>();
  Statistics* const statistics = reinterpret_cast<Statistics*>(residuals.data());
  Pixels pixels[1];

  const auto sum = [&](const Tile& tile) {
    // A thread has few elements, so it can measure them from the first.
    Channels own = {}, sums = {}, squares = {};
    int count = 0;
    tile.ForEachPixel([&](int pixel, long long) {
      for (int i = 0; i < kWidth; ++i) {
        if (pixel == 0) own[i] = Widen(pixels[0][0][i]);
        const Wide distance = Widen(pixels[0][pixel][i]) - own[i];
        sums[i] += distance;
        squares[i] += distance * distance;
      }
      ++count;
    });
    Channels means;
    for (int i = 0; i < kWidth; ++i) {
      const Wide offset = sums[i] * (Wide(1) / max(count, 1));
      squares[i] -= offset * sums[i];
      means[i] = own[i] + offset;
      sums[i] = count * means[i];
    }
    SumOverRows(shared, 0, sums);
    const Wide share = Wide(1) / Tile::CountPixels(tile.index);
    for (int i = 0; i < kWidth; ++i) {
      const Wide rough = shared.sums[0][Column() + i] * share, move = means[i] - rough;
      squares[i] += count * move * move;
      sums[i] = count * move;
      means[i] = rough;
    }
    SumOverRows(shared, 0, sums, squares);
    for (int i = 0; i < kWidth && Row() == 0; ++i) {
      Wide& reported = shared.sums[0][Column() + i];
      shared.sums[1][Column() + i] -= reported * reported * share;
      reported = means[i] + reported * share;
    }
    __syncthreads();
  };

  const auto merge = [&](const Tile& tile, const TileSums* tiles) {
    // A long sum of the means themselves would drift, so each group's first is their origin.
    Channels sums = {}, shifts;
    for (int i = 0; i < kWidth; ++i) shifts[i] = tiles[0].at[0][GroupOf(Column(), i) * kGroupSize];
    ForEachTile([&](int index) {
      const auto means = tiles[index].Read(0);
      for (int i = 0; i < kWidth; ++i) sums[i] += Tile::CountPixels(index) * (means[i] - shifts[i]);
    });
    SumOverRows(shared, 0, sums);
    for (int i = 0; i < kWidth; ++i) {
      const bool repeats = i > 0 && kGroupSize % kWidth == 0;
      shifts[i] = repeats ? shifts[0] : shifts[i] + GroupMean(shared, 0, GroupOf(Column(), i));
    }
    Channels distances = {}, squares = {};
    ForEachTile([&](int index) {
      const auto means = tiles[index].Read(0), spreads = tiles[index].Read(1);
      const Wide count = Tile::CountPixels(index);
      for (int i = 0; i < kWidth; ++i) {
        const Wide distance = means[i] - shifts[i];
        distances[i] += count * distance;
        squares[i] += spreads[i] + count * distance * distance;
      }
    });
    SumOverRows(shared, 0, distances, squares);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (Row() > 0 || (Column() + i) % kGroupSize) continue;
      const Wide offset = GroupMean(shared, 0, GroupOf(Column(), i));
      const Wide variance = GroupMean(shared, 1, GroupOf(Column(), i)) - offset * offset;
      statistics[tile.Group(i)] = {shifts[i], offset,
                                   1 / sqrt((variance < 0 ? 0 : variance) + Wide(kEpsilon))};
    }
  };

  const auto apply = [&](const Tile& tile) {
    const Affine affine(tile, statistics, scale.data(), bias.data());
    tile.ForEachPixel([&](int pixel, long long at) {
      Channels results;
      for (int i = 0; i < kWidth; ++i) {
        results[i] = affine.Activated(i, Widen(pixels[0][pixel][i]) - affine.shift[i]).value;
      }
      Store<Reuse::kNever>(y + at, Pack<T>(results));
    });
  };

  InTwoPasses(shared, counters.data(), scratch.data(), {x.data()}, pixels, sum, merge, apply);
}
