// A tile's two sums are of its elements' distances from their group's first, and of their squared
// distances from their own mean. So nothing comes from a difference of large numbers.
#include "ops/norm/group_norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, 3)
    group_norm_forward(Tensor<const T> x, Tensor<const Wide> scale, Tensor<const Wide> bias,
                       Tensor<T> y, Tensor<Wide> residuals, Tensor<int> counters,
                       Tensor<Wide> scratch) {
  Shared& shared = SharedMemory<Shared>();
  Statistics* const statistics = reinterpret_cast<Statistics*>(residuals.data());
  Pixels pixels[1];

  const auto origin = [&](const Tile& tile, int i) {
    const int channel = GroupOf(tile.Channel(), i) * kGroupSize;
    return Widen(Load<1>(x + (1LL * tile.item * kPixels * kChannels + channel))[0]);
  };

  const auto sum = [&](const Tile& tile) {
    Channels origins;
    for (int i = 0; i < kWidth; ++i) origins[i] = origin(tile, i);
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
      means[i] = own[i] - origins[i] + offset;
      sums[i] = count * means[i];
    }
    SumOverRows(shared, 0, sums);
    for (int i = 0; i < kWidth; ++i) {
      const Wide tile_mean =
          shared.sums[0][Column() + i] * (Wide(1) / Tile::CountPixels(tile.index));
      squares[i] += count * (means[i] - tile_mean) * (means[i] - tile_mean);
    }
    SumOverRows(shared, 1, squares);
  };

  const auto merge = [&](const Tile& tile, const TileSums* tiles) {
    Channels sums = {}, shifts;
    ForEachTile([&](int index) {
      const auto totals = tiles[index].Read(0);
      for (int i = 0; i < kWidth; ++i) sums[i] += totals[i];
    });
    SumOverRows(shared, 0, sums);
    for (int i = 0; i < kWidth; ++i) {
      const bool repeats = i > 0 && kGroupSize % kWidth == 0;
      shifts[i] = repeats ? shifts[0] : GroupMean(shared, 0, GroupOf(Column(), i));
    }
    Channels distances = {}, squares = {};
    ForEachTile([&](int index) {
      const auto totals = tiles[index].Read(0), spreads = tiles[index].Read(1);
      const Wide count = Tile::CountPixels(index);
      for (int i = 0; i < kWidth; ++i) {
        const Wide distance = totals[i] * (1 / count) - shifts[i];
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
      const Wide first = origin(tile, i), shift = first + shifts[i];
      statistics[tile.Group(i)] = {shift, first - shift + shifts[i] + offset,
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
