// Max and average pooling of (batch, Z, Y, X, channels). In either pass a thread takes kWidth
// channels of a tile of results, and reads once what the tile's windows share. It goes through that
// row by row, and stores each row of the tile as soon as it is complete.
#include "ops/pooling/axes.cuh"

// T, Index, Tap (holds a place in a window); the axes Z, Y, X; kBatch, kChannels, kWidth; kThreads;
// kTileZ, kTileY, kTileX; kIsMax, kIsMean; kRadix; kTraining (forward only)
#include "constants"

using Wide = WideOf<T>;

constexpr int kTaps = Z::kWindow * Y::kWindow * X::kWindow;

// A tap's number has its column in the low bits, which count up to kRadix.
int TapNumber(int z, int y, int x) { return (z * Y::kWindow + y) * kRadix + x; }

// Whether a max pool keeps 16-bit numbers in pairs, and their taps too.
constexpr bool kIsPaired = sizeof(T) == 2 && kWidth % 2 == 0 && kTaps <= 4096;
constexpr int kPairs = (kWidth + 1) / 2;
constexpr unsigned kBoth = 0x10001;

// Of a loop whose every turn has so many loads.
constexpr int Unrolling(long long turns, long long loads = 1) {
  return turns * loads <= (kTileY * kTileX > 1 ? 160 : 32) ? turns : CeilDiv(8, loads);
}

struct Point {
  Point operator-(Point p) const { return {z - p.z, y - p.y, x - p.x}; }

  Index z, y, x;
};

// What a thread takes, among so many tiles. Where a pixel has channels for several warps, a block
// still covers a stretch of a row, and so finds in L1 what its tiles share.
template <long long z, long long y, long long x>
struct Share {
  static constexpr int kVectors = kChannels / kWidth, kLanes = kVectors % kWarp ? kVectors : kWarp;

  Share() : item(Index(blockIdx.x) * kThreads + threadIdx.x) {
    const Index lane = TakeDigit<kLanes>(item);
    tile.x = TakeDigit<x>(item);
    channel = (TakeDigit<kVectors / kLanes>(item) * kLanes + lane) * kWidth;
    tile.y = TakeDigit<y>(item);
    tile.z = TakeDigit<z>(item);
  }

  Index item, channel;
  Point tile;
};

// An array of images. Offsets are wide, so that those of a tile become constants in its loads.
template <long long z, long long y, long long x>
struct Images {
  static bool Hold(Point p) { return IsBelow(p.z, z) && IsBelow(p.y, y) && IsBelow(p.x, x); }
  static long long Offset(Point p) { return ((p.z * y + p.y) * x + p.x) * kChannels; }
  static long long At(Index item, Point p, Index channel) {
    return item * (z * y * x * kChannels) + Offset(p) + channel;
  }
};
using Inputs = Images<Z::kSize, Y::kSize, X::kSize>;
using Outputs = Images<Z::kOutputs, Y::kOutputs, X::kOutputs>;

// What a window's sum is multiplied by.
Wide Weight(Point output) {
  return kIsMean ? 1 / Wide(Z::Count(output.z) * Y::Count(output.y) * X::Count(output.x)) : 1;
}
