// Group norm of (batch, pixels, channels), which reads each input from memory once.
//
// A part is kTileChannels channels of one item, in whole groups, and is cut into tiles of pixels. A
// block first takes sums over one tile, and the block that finishes a part merges its sums. Then it
// normalises the tile that came kLag places earlier, whose part is done and still in L2.
//
// Constants: kActivation, kCoef, kEpsilon; kBatch, kPixels, kChannels, kGroupSize; kDepth (a
// thread's pixels), kLag
#include "ops/common/activations.cuh"
#include "ops/norm/tile.cuh"

constexpr int kTilePixels = kRows * kDepth;
constexpr int kChannelTiles = kChannels / kTileChannels,
              kTilesPerPart = CeilDiv(kPixels, kTilePixels);
constexpr int kTiles = kBatch * kChannelTiles * kTilesPerPart;
constexpr Wide kGroupElements = Wide(kPixels) * kGroupSize;
// So a block waits only for those that started before it, and cannot wait for ever.
static_assert(kLag >= kTilesPerPart - 1);

// The mean is `shift + offset`. In one number it would round away the spread of data far from zero.
struct Statistics {
  Wide shift, offset, inverse_deviation;
};

using Pixels = Vector<T, kWidth>[kDepth];

struct Shared : ChannelSums {
  int ticket;
  bool is_last;
};

// The group of the `i`th of a thread's channels. Where all share one, the compiler sees that.
int GroupOf(int first, int i) {
  return (kGroupSize % kWidth == 0 ? first : first + i) / kGroupSize;
}

// Turns the sums of a group's channels into a mean of its elements.
Wide GroupMean(const Shared& shared, int which, int group) {
  Wide sum = 0;
#pragma unroll 8
  for (int i = 0; i < kGroupSize; ++i) sum += shared.sums[which][group * kGroupSize + i];
  return sum / kGroupElements;
}

// The two sums of each channel of each tile, on their way to the block that merges them.
struct TileSums {
  Vector<Wide, kWidth> Read(int which) const {
    return reinterpret_cast<const Vector<Wide, kWidth>&>(at[which][Column()]);
  }

  Wide at[2][kTileChannels];
};

struct Tile {
  explicit Tile(int number) : part(number) {
    index = TakeDigit<kTilesPerPart>(part);
    item = part;
    first_channel = kTileChannels * TakeDigit<kChannelTiles>(item);
  }

  static int CountPixels(int index) {
    return kPixels % kTilePixels == 0 || index < kTilesPerPart - 1 ? kTilePixels
                                                                   : kPixels % kTilePixels;
  }

  int Channel() const { return first_channel + Column(); }
  long long Group(int i) const {
    return 1LL * item * (kChannels / kGroupSize) + GroupOf(Channel(), i);
  }
  long long FirstGroup() const { return 1LL * part * (kTileChannels / kGroupSize); }

  // Calls `use(i, at)` for each of this thread's pixels, with its index in the arrays.
  template <typename Use>
  void ForEachPixel(Use use) const {
    const long long first = 1LL * item * kPixels + index * kTilePixels + Row();
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (HasRow() && (kPixels % kTilePixels == 0 || i * kRows + Row() < CountPixels(index))) {
        use(i, (first + i * kRows) * kChannels + Channel());
      }
    }
  }

  template <Reuse reuse>
  void Fetch(const T* from, Pixels& to) const {
    ForEachPixel([&](int i, long long at) { to[i] = Load<kWidth, reuse>(from + at); });
  }

  int part, index, item, first_channel;
};

// A thread's channels before the activation: `(x - shift) * gain + lift`.
struct Affine {
  Affine(const Tile& tile, const Statistics* statistics, const Wide* scale, const Wide* bias) {
    const auto scales = Load<kWidth>(scale + tile.Channel());
    const auto biases = Load<kWidth>(bias + tile.Channel());
    for (int i = 0; i < kWidth; ++i) {
      const Statistics group = statistics[tile.Group(i)];
      shift[i] = group.shift;
      gain[i] = group.inverse_deviation * scales[i];
      lift[i] = biases[i] - group.offset * gain[i];
    }
  }

  ValueAndSlope<Wide> Activated(int i, Wide distance) const {
    return Activate<kActivation>(distance * gain[i] + lift[i], Wide(kCoef));
  }

  Channels shift, gain, lift;
};

// The work of a block. `sum(tile)` fills `shared.sums`, and `merge(tile, sums)` gets those of a
// whole part. `sum` and `apply(tile)` find the tile's `inputs` in `pixels`. `counters` starts as
// zeros, one for the tickets and one for each part.
template <int n, typename Sum, typename Merge, typename Apply>
void InTwoPasses(Shared& shared, int* counters, Wide* scratch, const T* const (&inputs)[n],
                 Pixels (&pixels)[n], Sum sum, Merge merge, Apply apply) {
  // Unlike `blockIdx`, tickets are sure to follow the order in which blocks start.
  if (threadIdx.x == 0) shared.ticket = atomicAdd(counters, 1);
  __syncthreads();
  const int ticket = shared.ticket;
  int* const done = counters + 1;

  if (ticket < kTiles) {
    const Tile tile(ticket);
    TileSums* const sums = reinterpret_cast<TileSums*>(scratch) + tile.part * kTilesPerPart;
    constexpr Reuse kReuse = kLag ? Reuse::kLikely : Reuse::kNever;
    for (int i = 0; i < n; ++i) tile.Fetch<kReuse>(inputs[i], pixels[i]);
    sum(tile);
    for (int i = threadIdx.x; i < 2 * kTileChannels; i += kThreads) {
      sums[tile.index].at[i / kTileChannels][i % kTileChannels] =
          shared.sums[i / kTileChannels][i % kTileChannels];
    }
    __syncthreads();
    if (threadIdx.x == 0) shared.is_last = Increment(done + tile.part) == kTilesPerPart - 1;
    __syncthreads();
    if (shared.is_last) {
      merge(tile, sums);
      __syncthreads();
      if (threadIdx.x == 0) Increment(done + tile.part);
    }
  }
  if (ticket >= kLag) {
    const Tile tile(ticket - kLag);
    for (int i = 0; i < n && kLag; ++i) tile.Fetch<Reuse::kNever>(inputs[i], pixels[i]);
    if (threadIdx.x == 0) AwaitCount(done + tile.part, kTilesPerPart + 1);
    __syncthreads();
    apply(tile);
  }
}

// Calls `use(index)` for this thread's share of the tiles of a part.
template <typename Use>
void ForEachTile(Use use) {
#pragma unroll 4
  for (int index = Row(); HasRow() && index < kTilesPerPart; index += kRows) use(index);
}
