// A depthwise convolution of (batch, Z, Y, X, channels), and its transposes.
//
// A thread takes kWidth channels of a tile of *targets*, which are spaced so that their windows
// overlap whatever the dilation. It loads each of their *sources* once, a row at a time, and the
// caches serve what neighbouring tiles share. A large window is taken in *chunks* of taps.
//
// Along each axis, target j meets source j * kStep + i through the i-th of its taps. The input's
// gradient has that form too: pixels that are lcm(stride, dilation) apart have the same taps.
#include "runtime/common.cuh"

constexpr long long Gcd(long long a, long long b) { return b ? Gcd(b, a % b) : a; }

// The sources are the convolution's input, and the targets its result.
template <long long size, long long outputs, long long window, long long stride, long long dilation,
          long long padding, int tile, int chunk>
struct Forward {
  static constexpr long long kSources = size, kTargets = outputs, kWindow = window, kTaps = window;
  static constexpr long long kSourceSpacing = dilation, kTapSpacing = 1;
  static constexpr long long kTargetSpacing = dilation / Gcd(stride, dilation);
  static constexpr int kStep = tile == 1 ? 1 : stride / Gcd(stride, dilation);
  static constexpr int kTile = tile, kChunk = chunk;
  static constexpr bool kHasAllTaps = true, kHasSameTaps = true;

  template <typename Index>
  static Index FirstTap(Index target) {
    return 0;
  }
  template <typename Index>
  static Index FirstSource(Index target) {
    return target * Index(stride) - Index(padding);
  }
};

// The other way round. With g = gcd(stride, dilation), `inverse` is that of dilation / g, modulo
// stride / g.
template <long long size, long long outputs, long long window, long long stride, long long dilation,
          long long padding, int tile, int chunk, long long inverse>
struct Transposed {
  static constexpr long long kCommon = Gcd(stride, dilation), kPeriod = stride / kCommon;
  static constexpr long long kSources = outputs, kTargets = size, kWindow = window;
  static constexpr long long kTaps = CeilDiv(window, kPeriod), kTapSpacing = -kPeriod;
  static constexpr long long kSourceSpacing = dilation / kCommon;
  static constexpr long long kTargetSpacing = stride * kSourceSpacing;
  static constexpr int kStep = 1, kTile = tile, kChunk = chunk;
  static constexpr bool kHasAllTaps = kCommon == 1 && window % kPeriod == 0;
  static constexpr bool kHasSameTaps = stride == 1;

  // The last for which target + padding - tap * dilation is a multiple of the stride.
  template <typename Index>
  static Index FirstTap(Index target) {
    Index rest = target + Index((padding % stride + stride) % stride);
    if (TakeDigit<kCommon>(rest) != 0) return -1;
    const Index residue = TakeDigit<kPeriod>(rest);
    return (inverse <= 1 ? residue : residue * inverse % kPeriod) + (kTaps - 1) * kPeriod;
  }
  template <typename Index>
  static Index FirstSource(Index target) {
    return (target + Index(padding) - FirstTap(target) * Index(dilation)) / Index(stride);
  }
};

// T, Index; Z, Y, X; kBatch, kSourceChannels, kChannels (of the targets), kWidth; kThreads,
// kResidentBlocks; and each kernel's own
#include "constants"

using Wide = WideOf<T>;
using Channels = Vector<T, kWidth>;

struct Point {
  int z, y, x;
};

// Splits off the last three digits, in these bases.
template <int z, int y, int x>
constexpr Point Digits(int number) {
  return {number / x / y % z, number / x % y, number % x};
}

// One axis of a tile, and of a chunk of its taps.
template <typename A>
struct Span {
  static constexpr long long kPhases = Least(A::kTargetSpacing, A::kTargets);
  static constexpr long long kTiles = kPhases * CeilDiv(A::kTargets, A::kTargetSpacing* A::kTile);
  static constexpr int kChunks = CeilDiv(A::kTaps, A::kChunk);
  static constexpr int kReach = (A::kTile - 1) * A::kStep + A::kChunk;
  static constexpr long long kLastTarget =
      (kTiles / kPhases - 1) * A::kTargetSpacing * A::kTile + kPhases - 1;

  Span(Index tile, int chunk) {
    const Index phase = TakeDigit<kPhases>(tile);
    target = tile * Index(A::kTargetSpacing * A::kTile) + phase;
    source = A::FirstSource(target) + chunk * Index(A::kChunk * A::kSourceSpacing);
    tap = A::FirstTap(target) + chunk * Index(A::kChunk * A::kTapSpacing);
  }

  bool HasTarget(int j) const {
    return kLastTarget + j * A::kTargetSpacing < A::kTargets ||
           target + j * Index(A::kTargetSpacing) < Index(A::kTargets);
  }
  // The middle of a tile is inside the array wherever the tile lies.
  bool HasSource(int u) const {
    const long long shift = u * A::kSourceSpacing;
    if (kChunks == 1 && A::kHasSameTaps && A::FirstSource(0ll) + shift >= 0 &&
        A::FirstSource(kLastTarget) + shift < A::kSources) {
      return true;
    }
    return IsBelow(source + u * Index(A::kSourceSpacing), A::kSources);
  }
  bool HasTap(int i) const {
    return (A::kHasAllTaps && A::kTaps % A::kChunk == 0) ||
           IsBelow(tap + i * Index(A::kTapSpacing), A::kWindow);
  }

  Index target, source, tap;  // The first of each.
};

// With a depth multiplier, so many channels of the targets share one of the sources, or one of the
// targets sums so many. A thread's channels then have the same sources.
constexpr int kCopies = CeilDiv(kChannels, kSourceChannels);
constexpr int kSummands = CeilDiv(kSourceChannels, kChannels), kFilters = kChannels * kSummands;
constexpr int kSourceWidth = kSourceChannels == kChannels ? kWidth : 1;

constexpr int kVectors = kChannels / kWidth;
constexpr int kTileTargets = Z::kTile * Y::kTile * X::kTile;
constexpr int kChunkTaps = Z::kChunk * Y::kChunk * X::kChunk;
constexpr int kChunks = Span<Z>::kChunks * Span<Y>::kChunks * Span<X>::kChunks;
constexpr long long kTiles = kBatch * Span<Z>::kTiles * Span<Y>::kTiles * Span<X>::kTiles;

// Its targets and taps have numbers, which are constants once the loops are unrolled. So each
// address is a constant distance from the first.
class Tile {
 public:
  Tile(Index number, int chunk)
      : Tile(number, Digits<Span<Z>::kChunks, Span<Y>::kChunks, Span<X>::kChunks>(chunk)) {}

  bool HasTarget(int number) const {
    const Point j = Digits<Z::kTile, Y::kTile, X::kTile>(number);
    return z_.HasTarget(j.z) & y_.HasTarget(j.y) & x_.HasTarget(j.x);
  }
  template <typename U>
  U* Target(U* targets, int number) const {
    const Point j = Digits<Z::kTile, Y::kTile, X::kTile>(number);
    constexpr auto At = Offset<Z::kTargets, Y::kTargets, X::kTargets, kChannels>;
    return Opaque(targets + At(item_, z_.target, y_.target, x_.target)) +
           At(0, j.z * Z::kTargetSpacing, j.y * Y::kTargetSpacing, j.x * X::kTargetSpacing);
  }

  bool HasTap(int number) const {
    const Point i = Digits<Z::kChunk, Y::kChunk, X::kChunk>(number);
    return z_.HasTap(i.z) & y_.HasTap(i.y) & x_.HasTap(i.x);
  }
  template <typename U>
  U* Tap(U* kernel, int number) const {
    const Point i = Digits<Z::kChunk, Y::kChunk, X::kChunk>(number);
    constexpr auto At = Offset<Z::kWindow, Y::kWindow, X::kWindow, kFilters>;
    return Opaque(kernel + At(0, z_.tap, y_.tap, x_.tap)) +
           At(0, i.z * Z::kTapSpacing, i.y * Y::kTapSpacing, i.x * X::kTapSpacing);
  }

  // Calls `visit(target, tap, source's channels)`.
  template <typename Visit>
  __forceinline__ void ForEachProduct(const T* sources, Visit visit) const {
    constexpr auto At = Offset<Z::kSources, Y::kSources, X::kSources, kSourceChannels>;
    sources = Opaque(sources + At(item_, z_.source, y_.source, x_.source));
#pragma unroll
    for (int line = 0; line < Span<Z>::kReach * Span<Y>::kReach; ++line) {
      const Point u = Digits<Span<Z>::kReach, Span<Y>::kReach, 1>(line);
      Wide row[Span<X>::kReach][kWidth];
#pragma unroll
      for (int x = 0; x < Span<X>::kReach; ++x) {
        const long long at =
            At(0, u.z * Z::kSourceSpacing, u.y * Y::kSourceSpacing, x * X::kSourceSpacing);
        Vector<T, kSourceWidth> source = {};
        if (z_.HasSource(u.z) & y_.HasSource(u.y) & x_.HasSource(x)) {
          source = Load<kSourceWidth>(sources + at);
        }
        for (int c = 0; c < kWidth; ++c) row[x][c] = Widen(source[c % kSourceWidth]);
      }
#pragma unroll
      for (int targets = 0; targets < Z::kTile * Y::kTile; ++targets) {
        const Point j = Digits<Z::kTile, Y::kTile, 1>(targets);
        const int z = u.z - j.z * Z::kStep, y = u.y - j.y * Y::kStep;
        if (z < 0 || z >= Z::kChunk || y < 0 || y >= Y::kChunk) continue;
#pragma unroll
        for (int product = 0; product < X::kChunk * X::kTile; ++product) {
          const int tap = product / X::kTile, target = product % X::kTile;
          visit(targets * X::kTile + target, (z * Y::kChunk + y) * X::kChunk + tap,
                row[target * X::kStep + tap]);
        }
      }
    }
  }

 private:
  Tile(Index number, Point chunk)
      : x_(TakeDigit<Span<X>::kTiles>(number), chunk.x),
        y_(TakeDigit<Span<Y>::kTiles>(number), chunk.y),
        z_(TakeDigit<Span<Z>::kTiles>(number), chunk.z),
        item_(number) {}

  template <long long depth, long long height, long long width, int channels>
  static long long Offset(long long item, long long z, long long y, long long x) {
    return (((item * depth + z) * height + y) * width + x) * channels;
  }

  Span<X> x_;
  Span<Y> y_;
  Span<Z> z_;
  Index item_;
};
