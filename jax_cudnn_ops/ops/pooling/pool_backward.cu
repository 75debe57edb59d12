// A thread gathers from the windows over its tile of pixels. So nothing is added atomically, and
// the bits repeat. It sums along each row of windows first, and the tile's rows share those sums.
#include "ops/pooling/pool.cuh"

// One axis of the windows over a tile. A tile is one pixel, or whole strides counted from the start
// of the padding. Then every tile lies alike under its windows, and the taps are constants.
template <typename A, int tile>
struct Cover {
  static constexpr bool kIsAligned = tile > 1 || A::kStride == 1 && A::kDilation == 1;
  static constexpr int kStrides = tile > 1 ? tile / A::kStride : 1;
  static constexpr int kSteps = A::kHolders + kStrides - 1,
                       kShift = A::kPadding % (tile / kStrides);
  static constexpr long long kTiles = CeilDiv(kShift + A::kSize, tile);

  explicit Cover(Index number) : number(number), pixel(number * tile - kShift) {}

  // With the tap of the tile's first pixel.
  Holder<Index> At(int step) const {
    if constexpr (kIsAligned) {
      const int back = A::kHolders - 1 - step;
      return {number * kStrides + A::kPadding / A::kStride - back, back * A::kStride};
    } else {
      return A::HolderOf(pixel, step);
    }
  }
  bool HasPixel(int i) const { return tile == 1 || IsBelow(pixel + i, A::kSize); }

  static bool Covers(Holder<Index> holder, int i) { return IsBelow(holder.tap + i, A::kWindow); }

  Index number, pixel;
};

// What a row of windows gives to a column of pixels. In a mean, each pixel under them gets it all.
struct Shares {
  void Take(Vector<T, kWidth> dy, Vector<Tap, kWidth>, int, Wide weight) {
    for (int i = 0; i < kWidth; ++i) values[i] += Widen(dy[i]) * weight;
  }

  void AddTo(Wide (&sums)[kWidth], int) const {
    for (int i = 0; i < kWidth; ++i) sums[i] += values[i];
  }

  Wide values[kWidth];
};

// In a max pool one pixel does: the windows see the same part of the column, so all whose first
// maximum lies in it have the same.
template <typename Number, bool is_paired = kIsPaired>
struct Prizes {
  void Take(Vector<T, kWidth> dy, Vector<Tap, kWidth> taps, int column, Wide) {
    for (int i = 0; i < kWidth; ++i) {
      if (taps[i] % kRadix == column) values[i] += Widen(dy[i]), rows[i] |= taps[i];
    }
  }

  void AddTo(Wide (&sums)[kWidth], int row) const {
    for (int i = 0; i < kWidth; ++i) {
      if ((rows[i] & -kRadix) == row) sums[i] += values[i];
    }
  }

  Wide values[kWidth];
  int rows[kWidth];
};

template <typename Number>
struct Prizes<Number, true> {
  // Small taps stay bytes, and two pairs share a word. Others take a half each.
  static constexpr int kPairsInWord = Z::kWindow * Y::kWindow * kRadix <= 64 ? 2 : 1;
  static constexpr unsigned kColumns = (kRadix - 1) * kBoth;
  static constexpr unsigned kRows = (Tap(-1) & -kRadix) * kBoth;

  void Take(Vector<Number, kWidth> dy, Vector<Tap, kWidth> taps, int column, float) {
    unsigned pairs[kPairs], words[kPairs] = {};
    memcpy(pairs, &dy, sizeof(pairs));
    memcpy(words, &taps, sizeof(taps));
    for (int i = 0; i < kPairs; ++i) {
      const unsigned order = kPairsInWord == 2 ? 0x3120 : i % 2 ? 0x4342 : 0x4140;
      const unsigned word = sizeof(Tap) == 1 ? __byte_perm(words[i / 2], 0, order) : words[i];
      const int shift = i % kPairsInWord * 8;
      const unsigned is_here = MaskIfTagged(word & kColumns << shift, column << shift);
      for (int j = 0; j < 2; ++j) values[2 * i + j] += HalfOf<Number>(pairs[i] & is_here, j);
      rows[i] |= word & is_here;
    }
  }

  void AddTo(float (&sums)[kWidth], int row) const {
    for (int i = 0; i < kPairs; ++i) {
      const int shift = i % kPairsInWord * 8;
      AddIfTagged(sums + 2 * i, values + 2 * i, rows[i] & kRows << shift, row << shift);
    }
  }

  float values[kWidth];
  unsigned rows[kPairs];
};

template <bool is_max>
auto EmptyLine() {
  if constexpr (is_max) {
    return Prizes<T>{};
  } else {
    return Shares{};
  }
}
using Line = decltype(EmptyLine<kIsMax>());

// Calls `f(k, i, j)` with constants, so that it can index registers.
template <int planes, int rows, int columns, typename F>
void ForEach(F f) {
#pragma unroll
  for (int n = 0; n < planes * rows * columns; ++n) {
    f(n / columns / rows, n / columns % rows, n % columns);
  }
}

// A tile of several strides is walked down, with sums for only the rows under the current window.
// A long walk stays a loop, which needs few enough registers for three blocks to share a processor.
constexpr int kStrides = Cover<Y, kTileY>::kStrides, kStep = kTileY / kStrides;
constexpr bool kWalks = kStrides > 1, kLoops = kStrides > 8;
constexpr int kOpenRows = kWalks ? Y::kHolders * kStep : kTileY;

// For rows of many windows, a branch costs less than a predicate on every load.
constexpr bool kSkipsRows = kIsMax && X::kWindow > 3;

extern "C" __global__ void __launch_bounds__(kThreads, kLoops ? 3 : 0)
    pool_backward(Tensor<const T> dy, Tensor<const unsigned char> residuals, Tensor<T> dx) {
  const Share<Cover<Z, kTileZ>::kTiles, Cover<Y, kTileY>::kTiles, Cover<X, kTileX>::kTiles> own;
  if (own.item >= kBatch) return;
  const Cover<Z, kTileZ> z(own.tile.z);
  const Cover<Y, kTileY> y(own.tile.y);
  const Cover<X, kTileX> x(own.tile.x);
  const Point origin = {z.At(0).output, y.At(0).output, x.At(0).output};
  const long long first = Outputs::At(own.item, origin, own.channel);
  const T* gradients = Opaque(dy + first);
  const Tap* taps = Opaque(reinterpret_cast<const Tap*>(residuals.data()) + first);
  T* results = dx + Inputs::At(own.item, {z.pixel, y.pixel, x.pixel}, own.channel);

  constexpr int kRows = y.kSteps * z.kSteps;
  Wide sums[kTileZ][kOpenRows + kStep][kTileX][kWidth] = {};
#pragma unroll(kLoops ? Y::kHolders * z.kSteps : Unrolling(kRows, x.kSteps))
  for (int number = 0; number < kRows; ++number) {
    auto plane = z.At(number % z.kSteps), row = y.At(number / z.kSteps);
    if (kWalks) row.tap = 0;
    const bool has_row = IsBelow(plane.output, Z::kOutputs) && IsBelow(row.output, Y::kOutputs);
    const Point ahead = {plane.output, row.output + 2, origin.x + x.kSteps / 2};
    if (kLoops && Outputs::Hold(ahead)) {
      PrefetchToL2(gradients + Outputs::Offset(ahead - origin));
      if (kIsMax) PrefetchToL2(taps + Outputs::Offset(ahead - origin));
    }
    if (has_row || !kSkipsRows) {
      Line lines[kTileX] = {};
      for (Line& line : lines) {
        for (Wide& value : line.values) value = -0.0;  // Unlike 0, it costs nothing to add to.
      }
#pragma unroll Unrolling(x.kSteps)
      for (int step = 0; step < x.kSteps; ++step) {
        const auto column = x.At(step);
        const Point output = {plane.output, row.output, column.output};
        const bool exists = has_row && IsBelow(output.x, X::kOutputs);
        const long long at = Outputs::Offset(output - origin);
        Vector<T, kWidth> gradient = {};
        Vector<Tap, kWidth> chosen = {};
        if (exists) gradient = Load<kWidth>(gradients + at);
        if (exists && kIsMax) chosen = Load<kWidth>(taps + at);
        const Wide weight = exists ? Weight(output) : 0;
#pragma unroll
        for (int j = 0; j < kTileX; ++j) {
          if (x.Covers(column, j)) lines[j].Take(gradient, chosen, column.tap + j, weight);
        }
      }
      ForEach<kTileZ, kOpenRows, kTileX>([&](int k, int i, int j) {
        if (!z.Covers(plane, k) || !y.Covers(row, i)) return;
        lines[j].AddTo(sums[k][i][j], TapNumber(plane.tap + k, row.tap + i, 0));
      });
    }
    if ((number + 1) % z.kSteps) continue;

    const int top = (number / z.kSteps - (Y::kHolders - 1)) * kStep;
    ForEach<kTileZ, kStep, kTileX>([&](int k, int i, int j) {
      if (top < 0 || !z.HasPixel(k) || !y.HasPixel(top + i) || !x.HasPixel(j)) return;
      Store(results + Inputs::Offset({k, top + i, j}), Pack<T>(sums[k][i][j]));
    });
    if (!kWalks) continue;
    ForEach<kTileZ, kOpenRows, kTileX>([&](int k, int i, int j) {
      for (int c = 0; c < kWidth; ++c) sums[k][i][j][c] = sums[k][i + kStep][j][c];
    });
  }
}
