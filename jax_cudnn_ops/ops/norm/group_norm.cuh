// Group norm of (batch, pixels, channels), which reads each input from memory about once.
//
// A part is kTileChannels channels of one item, in whole groups. Its pixels are cut into kSlices
// slices, one for each block. A block takes sums over its slice from the end to the start, waits
// for the others' sums, and then normalises the slice from the start. It still has the first pixels
// in its registers, and most of the rest are still in L2.
//
// Constants: kActivation, kCoef, kEpsilon; kPixels, kChannels, kGroupSize; kScaleStride and
// kBiasStride (between items); kSlices, kSlicePixels; kDepth (the pixels in a thread's registers),
// kResidentBlocks
#include "ops/common/activations.cuh"
#include "ops/norm/tile.cuh"

constexpr int kChannelTiles = kChannels / kTileChannels, kGroups = kTileChannels / kGroupSize;
constexpr int kSteps = CeilDiv(kSlicePixels, kRows);  // A thread takes a pixel in each.
constexpr long long kStep = 1LL * kRows * kChannels;
constexpr Wide kGroupElements = Wide(kPixels) * kGroupSize;

// A thread's channels lie in runs of so many that share a group.
constexpr int kRun = Least(kWidth, kGroupSize & -kGroupSize), kRuns = kWidth / kRun;

// The mean is `shift + offset`. In one number it would round away the spread of data far from zero.
struct Statistics {
  Wide shift, offset, inverse_deviation;
};

struct alignas(2 * sizeof(Wide)) Pair {
  Pair operator+(const Pair& other) const { return {first + other.first, second + other.second}; }

  Wide first, second;
};

// This block's.
struct Part {
  static int Number() { return blockIdx.x / kSlices; }
  static long long Item() { return Number() / kChannelTiles; }
  static int FirstChannel() { return Number() % kChannelTiles * kTileChannels; }
  static long long FirstGroup() { return 1LL * Number() * kGroups; }
};

// The group, among the part's, of a thread's run.
int GroupOf(int run) { return (Column() + run * kRun) / kGroupSize; }

struct Slice {
  int Pixels() const { return min(kSlicePixels, kPixels - index * kSlicePixels); }
  int Steps(int row) const { return (Pixels() - row + kRows - 1) / kRows; }
  int OwnSteps() const { return HasRow() ? Steps(Row()) : 0; }

  // Where this thread's pixel lies in the arrays.
  long long At(int step) const {
    const long long first = Part::Item() * kPixels + index * kSlicePixels + Row();
    return first * kChannels + Part::FirstChannel() + Column() + step * kStep;
  }

  int index;
};

Slice OwnSlice() { return {int(blockIdx.x % kSlices)}; }

// A thread's channels before the activation: `(x - shift) * gain + lift`.
struct Affine {
  Affine(const Statistics* of_part, const Wide* scale, const Wide* bias) {
    const int channel = Part::FirstChannel() + Column();
    const auto scales = Load<kWidth>(scale + Part::Item() * kScaleStride + channel);
    const auto biases = Load<kWidth>(bias + Part::Item() * kBiasStride + channel);
    for (int i = 0; i < kWidth; ++i) {
      const Statistics group = of_part[GroupOf(i / kRun)];
      shift[i / kRun] = group.shift;
      gain[i] = group.inverse_deviation * scales[i];
      lift[i] = biases[i] - group.offset * gain[i];
    }
  }

  Wide Distance(int i, T x) const { return Widen(x) - shift[i / kRun]; }
  ValueAndSlope<Wide> Activated(int i, Wide distance) const {
    return Activate<kActivation>(distance * gain[i] + lift[i], Wide(kCoef));
  }

  Wide shift[kRuns];
  Channels gain, lift;
};

// Passes twice over a slice of each of `n` inputs, kDepth steps at a time. The second pass begins
// with the steps that the first leaves in `held`.
template <int n>
struct Reader {
  // The step that starts the last turn.
  static constexpr int kLast = (kSteps - 1) / kDepth * kDepth;

  template <Reuse reuse>
  void Fetch(Slice slice, int first) {
    for (int input = 0; input < n; ++input) {
      const T* const from = Opaque(inputs[input] + slice.At(first));
      ForEach(slice.OwnSteps() - first,
              [&](int i) { held[i][input] = Load<kWidth, reuse>(from + i * kStep); });
    }
  }

  // Calls `use(pixels)` with a pixel of each input. A thread's loads start together.
  template <typename Use>
  void FirstPass(Slice slice, Use use) {
#pragma unroll 1
    for (int first = kLast; first >= 0; first -= kDepth) {
      first > 0 ? Fetch<Reuse::kLikely>(slice, first) : Fetch<Reuse::kNever>(slice, first);
      ForEach(slice.OwnSteps() - first, [&](int i) { use(held[i]); });
    }
  }

  // Fills this block's slice of `output`, where `compute(pixels, i)` gives a pixel's `i`th channel.
  template <typename Compute>
  void SecondPass(T* output, Compute compute) {
    const Slice slice = OwnSlice();
#pragma unroll 1
    for (int first = 0; first <= kLast; first += kDepth) {
      if (first > 0) Fetch<Reuse::kNever>(slice, first);
      T* const to = Opaque(output + slice.At(first));
      ForEach(slice.OwnSteps() - first, [&](int i) {
        Channels results;
        for (int channel = 0; channel < kWidth; ++channel)
          results[channel] = compute(held[i], channel);
        Store<Reuse::kNever>(to + i * kStep, Pack<T>(results));
      });
    }
  }

  template <typename Use>
  static void ForEach(int count, Use use) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (i < count) use(i);
    }
  }

  const T* inputs[n];
  Vector<T, kWidth> held[kDepth][n];
};

// Calls `finish(column, sum)` once for each column, with the sum of `term(column, i)` in a fixed
// order. All threads call it.
template <int columns, int terms, typename Term, typename Finish>
void Reduce(Term term, Finish finish) {
  using Sum = decltype(term(0, 0));
  constexpr int kSharers = [] {
    int lanes = 1;
    while (lanes < Least(kWarp, terms) && 2 * lanes * columns <= kThreads) lanes *= 2;
    return lanes;
  }();
  for (int first = 0; first < columns; first += kThreads / kSharers) {
    const int column = first + threadIdx.x / kSharers, lane = threadIdx.x % kSharers;
    Sum sum = {};
    if (column < columns) {
#pragma unroll 16
      for (int i = lane; i < terms; i += kSharers) sum = sum + term(column, i);
    }
    for (int distance = 1; distance < kSharers; distance *= 2) {
      struct Numbers {
        Wide at[sizeof(Sum) / sizeof(Wide)];
      } other = BitCast<Numbers>(sum);
      for (Wide& x : other.at) x = __shfl_xor_sync(kAllLanes, x, distance);
      sum = sum + BitCast<Sum>(other);
    }
    if (column < columns && lane == 0) finish(column, sum);
  }
}

// How the blocks of a part hand each other a `Pair` for each group.
//
// Nothing promises that they all run at once. So one that has waited for long takes the sums of a
// slice whose block has not started. Only a block that runs holds a claim, and it never waits while
// it does, so every wait ends. The late block repeats those sums to fill its registers, and writes
// the same bits over a report that others may be reading.
struct Team {
  // `counters` starts as zeros. A part has one for its finished slices, and a claim on each.
  Team(int* counters, Wide* scratch)
      : done(counters + 1LL * Part::Number() * (kSlices + 1)),
        reports(reinterpret_cast<Pair*>(scratch) + Part::FirstGroup() * kSlices) {}

  Pair& Report(int group, int slice) const { return reports[group * kSlices + slice]; }

  // Has `sum(slice)` called for every slice by some block, and for this block's own last. `next`
  // lies in shared memory, and `sum` has a barrier.
  template <typename Sum>
  void SumAll(int& next, Sum sum) const {
    const int own = OwnSlice().index;
    bool has_claim = kSlices > 1 && threadIdx.x == 0 && Claim(own);
    for (int slice = own;; slice = next < 0 ? own : next) {
      sum(Slice{slice});
      __syncthreads();
      if (kSlices == 1) return;
      if (threadIdx.x == 0) {
        const bool is_last = has_claim && Increment(done) == kSlices - 1;
        next = is_last ? -1 : AwaitOrClaim(slice == own ? kPatience : 0);
        has_claim = next >= 0;
      }
      __syncthreads();
      if (next < 0 && slice == own) return;
    }
  }

 private:
  // In reads of the counter. It is several times as long as a slice takes.
  static constexpr int kPatience = 200 + 4 * kSteps;

  bool Claim(int slice) const { return atomicAdd(done + 1 + slice, 1) == 0; }

  // Returns a slice that it has claimed, or -1 once all are done.
  int AwaitOrClaim(int patience) const {
#pragma unroll 1
    for (int i = kSlices + patience - 1; i >= 0; --i) {
      if (ReadCount(done) >= kSlices) return -1;
      if (i < kSlices && !ReadCount(done + 1 + i) && Claim(i)) return i;
    }
    AwaitCount(done, kSlices);
    return -1;
  }

  int* done;
  Pair* reports;
};
