// A slice reports its mean, and the sum of its squared distances from that. So the variance never
// comes from a difference of large numbers, and constant data has exactly its own mean.
#include "ops/norm/group_norm.cuh"

float Share(float part, float whole) { return FastDivide(part, whole); }
double Share(double part, double whole) { return part / whole; }

// Of some elements, whose mean is `shift + offset`.
struct Moments {
  static Moments Of(Wide count, Pair report) { return {count, report.first, 0, report.second}; }

  // Chan's update.
  Moments operator+(const Moments& other) const {
    const Wide both = count + other.count, origin = count ? shift : other.shift;
    const Wide gap = other.count ? (other.shift - origin) + (other.offset - offset) : 0;
    const Wide step = gap * Share(other.count, both ? both : 1);
    return {both, origin, offset + step, squares + other.squares + step * count * gap};
  }

  Wide count, shift, offset, squares;
};

struct Shared {
  Pair runs[kRows][kLanes * kRuns];
  Statistics groups[kGroups];
  int next_slice;
};

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    group_norm_forward(Tensor<const T> x, Tensor<const Wide> scale, Tensor<const Wide> bias,
                       Tensor<T> y, Tensor<Wide> residuals, Tensor<int> counters,
                       Tensor<Wide> reports) {
  auto& shared = SharedMemory<Shared>();
  Reader<1> reader = {{x.data()}};
  const Team team(counters.data(), reports.data());

  const auto conclude = [&](int group, const Moments& all) {
    const Wide mean = all.shift + all.offset, variance = all.squares / kGroupElements;
    shared.groups[group] = {mean, all.offset - (mean - all.shift),
                            1 / sqrt((variance < 0 ? 0 : variance) + Wide(kEpsilon))};
    if (OwnSlice().index > 0) return;
    reinterpret_cast<Statistics*>(residuals.data())[Part::FirstGroup() + group] =
        shared.groups[group];
  };

  team.SumAll(shared.next_slice, [&](Slice slice) {
    // A thread has few elements, so it can measure them from the first.
    const int steps = slice.OwnSteps();
    const auto origins = steps ? Load<kWidth>(x + slice.At(steps - 1)) : Vector<T, kWidth>{};
    Wide sums[kRuns] = {}, squares[kRuns] = {};
    reader.FirstPass(slice, [&](const auto& pixels) {
      for (int i = 0; i < kWidth; ++i) {
        const Wide distance = Widen(pixels[0][i]) - Widen(origins[i / kRun * kRun]);
        sums[i / kRun] += distance;
        squares[i / kRun] += distance * distance;
      }
    });
    for (int run = 0; run < kRuns && HasRow(); ++run) {
      const Wide offset = Share(sums[run], Wide(max(steps, 1)) * kRun);
      shared.runs[Row()][Column() / kRun + run] = {Widen(origins[run * kRun]) + offset,
                                                   squares[run] - offset * sums[run]};
    }
    __syncthreads();

    constexpr int kInGroup = kGroupSize / kRun;
    const auto of_run = [&](int group, int i) {
      const int row = i / kInGroup;
      return Moments::Of(Wide(slice.Steps(row)) * kRun,
                         shared.runs[row][group * kInGroup + i % kInGroup]);
    };
    Reduce<kGroups, kRows * kInGroup>(of_run, [&](int group, const Moments& all) {
      if (kSlices == 1) return conclude(group, all);
      team.Report(group, slice.index) = {all.shift + all.offset, all.squares};
    });
  });

  if (kSlices > 1) {
    // The first slice is a large enough sample for its mean to be the origin.
    const auto of_slice = [&](int group, int index) {
      const auto [mean, squares] = team.Report(group, index);
      const Wide gap = mean - team.Report(group, 0).first;
      const Wide sum = gap * (Wide(Slice{index}.Pixels()) * kGroupSize);
      return Pair{sum, squares + sum * gap};
    };
    Reduce<kGroups, kSlices>(of_slice, [&](int group, Pair all) {
      const Wide offset = all.first / kGroupElements;
      conclude(group, {kGroupElements, team.Report(group, 0).first, offset,
                       all.second - offset * all.first});
    });
    __syncthreads();
  }

  const Affine affine(shared.groups, scale.data(), bias.data());
  reader.SecondPass(y.data(), [&](const auto& pixels, int i) {
    return affine.Activated(i, affine.Distance(i, pixels[0][i])).value;
  });
}
