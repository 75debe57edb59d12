// With `g` for the gradient before the activation and `d` for `x - shift`, a slice's two sums are
// of `g` and of `g * d`. The gradient of `x` is then `g * gain + d * tilt + level`.
#include "ops/norm/group_norm.cuh"

struct Shared {
  Pair channels[kRows][kTileChannels];
  Pair corrections[kGroups];  // The tilt and the level.
  int next_slice;
};

// `dscale` and `dbias` are each slice's shares: (batch, slices, channels).
extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    group_norm_backward(Tensor<const T> x, Tensor<const Wide> scale, Tensor<const Wide> bias,
                        Tensor<const Wide> residuals, Tensor<const T> dy, Tensor<T> dx,
                        Tensor<Wide> dscale, Tensor<Wide> dbias, Tensor<int> counters,
                        Tensor<Wide> reports) {
  auto& shared = SharedMemory<Shared>();
  Reader<2> reader = {{x.data(), dy.data()}};
  const Team team(counters.data(), reports.data());
  const auto* const groups =
      reinterpret_cast<const Statistics*>(residuals.data()) + Part::FirstGroup();
  const Affine affine(groups, scale.data(), bias.data());

  const auto d_and_g = [&](const auto& pixels, int i) {
    const Wide d = affine.Distance(i, pixels[0][i]);
    return Pair{d, Widen(pixels[1][i]) * affine.Activated(i, d).slope};
  };

  const auto conclude = [&](int group, Pair all) {
    const Wide inverse = groups[group].inverse_deviation;
    const Wide tilt = -all.second / kGroupElements * inverse * inverse;
    shared.corrections[group] = {
        tilt, -all.first / kGroupElements * inverse - groups[group].offset * tilt};
  };

  team.SumAll(shared.next_slice, [&](Slice slice) {
    Pair sums[kWidth] = {};
    reader.FirstPass(slice, [&](const auto& pixels) {
      for (int i = 0; i < kWidth; ++i) {
        const auto [d, g] = d_and_g(pixels, i);
        sums[i] = sums[i] + Pair{g, g * d};
      }
    });
    for (int i = 0; i < kWidth && HasRow(); ++i) shared.channels[Row()][Column() + i] = sums[i];
    __syncthreads();

    const auto of_row = [&](int channel, int row) { return shared.channels[row][channel]; };
    Reduce<kTileChannels, kRows>(of_row, [&](int channel, Pair all) {
      const Statistics group = groups[channel / kGroupSize];
      all.second = (all.second - group.offset * all.first) * group.inverse_deviation;
      const int place = Part::FirstChannel() + channel;
      const long long at = (Part::Item() * kSlices + slice.index) * kChannels + place;
      dbias[at] = all.first, dscale[at] = all.second;
      const Wide factor = scale[Part::Item() * kScaleStride + place];
      shared.channels[0][channel] = {all.first * factor, all.second * factor};
    });
    __syncthreads();

    const auto of_channel = [&](int group, int i) {
      return shared.channels[0][group * kGroupSize + i];
    };
    Reduce<kGroups, kGroupSize>(of_channel, [&](int group, Pair all) {
      if (kSlices == 1) return conclude(group, all);
      team.Report(group, slice.index) = all;
    });
  });

  if (kSlices > 1) {
    Reduce<kGroups, kSlices>([&](int group, int i) { return team.Report(group, i); }, conclude);
    __syncthreads();
  }

  Pair corrections[kRuns];
  for (int run = 0; run < kRuns; ++run) corrections[run] = shared.corrections[GroupOf(run)];
  reader.SecondPass(dx.data(), [&](const auto& pixels, int i) {
    const auto [d, g] = d_and_g(pixels, i);
    const auto [tilt, level] = corrections[i / kRun];
    return g * affine.gain[i] + (d * tilt + level);
  });
}
