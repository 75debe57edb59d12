// Batch norm of (pixels, channels), in two launches each way: one takes sums, the other applies
// them.
//
// A block keeps to the same kTileChannels channels. Their pixels are split among kSplits blocks,
// which take tiles in turn, so that all blocks cross the array together. The sums go from the end
// to the start: they begin on what the last op left in L2, and leave there what the second launch
// reads first.
//
// Constants: kPixels, kChannels, kSplits, kDepth (a thread's pixels in a tile). A kernel that reads
// bits has kRelu, or kHasMask and kMaskStride (the elements for each byte of the mask).
#include "ops/norm/tile.cuh"

static_assert(kWidth == 8, "a thread's bits of the relu or the mask make one byte");

constexpr int kChannelTiles = CeilDiv(kChannels, kTileChannels), kTilePixels = kRows * kDepth;
constexpr int kTiles = CeilDiv(kPixels, kTilePixels);

using Pixel = Vector<T, kWidth>;

enum class Order { kForward, kReversed };

int Split() { return blockIdx.x / kChannelTiles; }
int FirstChannel() { return blockIdx.x % kChannelTiles * kTileChannels; }
int Channel() { return FirstChannel() + Column(); }
bool HasChannels() { return HasRow() && (kChannels % kTileChannels == 0 || Channel() < kChannels); }

// This thread's part of an array with an entry for each channel.
Vector<Wide, kWidth> Own(Tensor<const Wide> entries) {
  return Load<kWidth>(entries + (HasChannels() ? Channel() : 0));
}

// Calls `use(fetch(at), at)` for each of this thread's pixels. A tile's loads all start together.
template <Order order, typename Fetch, typename Use>
void ForEachPixel(Fetch fetch, Use use) {
  if (!HasChannels()) return;
  for (int turn = Split(); turn < kTiles; turn += kSplits) {
    const int first = (order == Order::kForward ? turn : kTiles - 1 - turn) * kTilePixels + Row();
    const long long at = 1LL * first * kChannels + Channel(), step = 1LL * kRows * kChannels;
    const auto exists = [&](int i) {
      return kPixels % kTilePixels == 0 || first + i * kRows < kPixels;
    };
    decltype(fetch(at)) fetched[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (exists(i)) fetched[i] = fetch(at + i * step);
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (exists(i)) use(fetched[i], at + i * step);
    }
  }
}

// Copies `shared.sums` to this block's place in two arrays of (splits, channels).
void Report(const ChannelSums& shared, Tensor<Wide> first, Tensor<Wide> second) {
  for (int i = threadIdx.x; i < kTileChannels && FirstChannel() + i < kChannels; i += kThreads) {
    first[1LL * Split() * kChannels + FirstChannel() + i] = shared.sums[0][i];
    second[1LL * Split() * kChannels + FirstChannel() + i] = shared.sums[1][i];
  }
}

// A bit for each of this thread's channels. All are set unless the array `exists`.
template <bool exists, int stride = kWidth>
unsigned ReadBits(Tensor<const unsigned char> bits, long long at) {
  if (!exists) return 0xff;
  const unsigned byte = __ldg(bits + static_cast<unsigned long long>(at) / stride);
  // Where a byte stands for a whole pixel, the compiler should see that its bits are alike.
  return stride == kWidth ? byte : byte ? 0xff : 0;
}

// A NaN or an infinity that the mask leaves out has no derivative, and spoils no sum.
bool IsSpared(unsigned counted, int i, Wide distance) {
  return !(counted >> i & 1) && !isfinite(distance);
}
