// Windows are reduced along each row of pixels first, and the tile's rows share those results. In
// training, a max pool saves which tap held the first maximum.
#include "ops/pooling/pool.cuh"

// One axis of the pixels under a tile of outputs. Only dense sliding windows are tiled.
template <typename A, int tile>
struct Span {
  static constexpr int kSteps = (tile - 1) * A::kStride + A::kWindow;
  static constexpr long long kTiles = CeilDiv(A::kOutputs, tile);

  explicit Span(Index number) : output(number * tile), start(A::Start(output)) {}

  bool HasPixel(int step) const {
    return IsBelow(start + step * A::kDilation, A::kSize) && A::HasTap(output, step);
  }
  bool HasOutput(int i) const { return A::kOutputs % tile == 0 || output + i < A::kOutputs; }

  static int TapAt(int step, int i) { return step - i * A::kStride; }
  static bool Covers(int step, int i) { return tile == 1 || IsBelow(TapAt(step, i), A::kWindow); }

  Index output, start;
};

struct Sums {
  static Wide Padding() { return 0; }

  Sums() = default;
  Sums(Vector<T, kWidth> pixel, int) {
    for (int i = 0; i < kWidth; ++i) values[i] = Widen(pixel[i]);
  }

  void Take(const Sums& later) {
    for (int i = 0; i < kWidth; ++i) values[i] += later.values[i];
  }

  Wide values[kWidth];
};

// Maxima and their taps. The tap of a NaN or of minus infinity is arbitrary.
template <typename Number, bool is_paired = kIsPaired>
struct Maxima {
  static Wide Padding() { return -Infinity(); }

  Maxima() = default;
  Maxima(Vector<T, kWidth> pixel, int tap) {
    for (int i = 0; i < kWidth; ++i) values[i] = Widen(pixel[i]), taps[i] = tap;
  }

  void Take(const Maxima& later) {
    for (int i = 0; i < kWidth; ++i) {
      if (later.values[i] > values[i]) taps[i] = later.taps[i];
      values[i] = Larger(values[i], later.values[i]);
    }
  }

  bool AreTapsRight() const {
    bool are_right = true;
    for (int i = 0; i < kWidth; ++i) are_right &= values[i] > -Infinity();
    return are_right;
  }

  Vector<T, kWidth> Values() const { return Pack<T>(values); }

  Vector<Tap, kWidth> TapsFrom(int origin) const {
    Tap narrow[kWidth];
    for (int i = 0; i < kWidth; ++i) narrow[i] = taps[i] - origin;
    return BitCast<Vector<Tap, kWidth>>(narrow);
  }

  Wide values[kWidth];
  int taps[kWidth];
};

template <typename Number>
struct Maxima<Number, true> {
  static Wide Padding() { return -Infinity(); }

  Maxima() = default;
  Maxima(Vector<Number, kWidth> pixel, int tap) {
    memcpy(values, &pixel, sizeof(values));
    for (int i = 0; i < kPairs; ++i) taps[i] = tap * kBoth;
  }

  void Take(const Maxima& later) {
    for (int i = 0; i < kPairs; ++i) {
      const unsigned gains = GreaterPair(Number(), later.values[i], values[i]);
      taps[i] = later.taps[i] & gains | taps[i] & ~gains;
      values[i] = LargerPair(Number(), values[i], later.values[i]);
    }
  }

  bool AreTapsRight() const {
    const unsigned lowest = NarrowPair(Number(), -Infinity(), -Infinity());
    unsigned are_right = ~0u;
    for (int i = 0; i < kPairs; ++i) are_right &= GreaterPair(Number(), values[i], lowest);
    return are_right == ~0u;
  }

  Vector<Number, kWidth> Values() const { return BitCast<Vector<Number, kWidth>>(values); }

  Vector<Tap, kWidth> TapsFrom(int origin) const {
    unsigned words[kPairs];
    for (int i = 0; i < kPairs; ++i) words[i] = taps[i] - origin * kBoth;
    for (int i = 0; sizeof(Tap) == 1 && i < kPairs; i += 2) {
      words[i / 2] = __byte_perm(words[i], words[(i + 1) % kPairs], 0x6420);
    }
    Vector<Tap, kWidth> narrow;
    memcpy(&narrow, words, sizeof(narrow));
    return narrow;
  }

  unsigned values[kPairs], taps[kPairs];
};

// For a maximum that is NaN, the tap of the first NaN. For minus infinity, that of the first pixel.
// If there is none, any tap will do: the backward pass never visits padding.
int FindTap(const T* image, Point output, Wide maximum) {
  const Span<Z, 1> z(output.z);
  const Span<Y, 1> y(output.y);
  const Span<X, 1> x(output.x);
#pragma unroll 1
  for (int tap = 0; tap < kTaps; ++tap) {
    int k = tap;
    const int j = TakeDigit<X::kWindow>(k), i = TakeDigit<Y::kWindow>(k);
    if (!z.HasPixel(k) || !y.HasPixel(i) || !x.HasPixel(j)) continue;
    const Point pixel = {z.start + k * Z::kDilation, y.start + i * Y::kDilation,
                         x.start + j * X::kDilation};
    const Wide value = Widen(image[Inputs::Offset(pixel)]);
    if (value == maximum || value != value) return TapNumber(k, i, j);
  }
  return 0;
}

// Calls `finish(i, j, result)` for each output of the tile. Taps count from the tile's first row.
template <typename Result, typename Finish>
void Reduce(const T* corner, Span<Z, 1> z, Span<Y, kTileY> y, Span<X, kTileX> x, Finish finish) {
  constexpr int kRows = z.kSteps * y.kSteps;
  Wide fill[kWidth];
  for (int i = 0; i < kWidth; ++i) fill[i] = Result::Padding();
  const auto padding = Pack<T>(fill);

  Result results[kTileY][kTileX] = {};
#pragma unroll Unrolling(kRows, x.kSteps)
  for (int number = 0; number < kRows; ++number) {
    const int plane = number / y.kSteps, row = number % y.kSteps;
    const bool has_row = z.HasPixel(plane) && y.HasPixel(row);
    Result lines[kTileX] = {};
#pragma unroll Unrolling(x.kSteps)
    for (int column = 0; column < x.kSteps; ++column) {
      const Point step = {plane * Z::kDilation, row * Y::kDilation, column * X::kDilation};
      auto pixel = padding;
      if (has_row && x.HasPixel(column)) pixel = Load<kWidth>(corner + Inputs::Offset(step));
#pragma unroll
      for (int j = 0; j < kTileX; ++j) {
        if (!x.Covers(column, j)) continue;
        const Result own(pixel, TapNumber(plane, row, x.TapAt(column, j)));
        x.TapAt(column, j) == 0 ? void(lines[j] = own) : lines[j].Take(own);
      }
    }
#pragma unroll
    for (int i = 0; i < kTileY; ++i) {
      if (!y.Covers(row, i)) continue;
      const int line = plane * Y::kWindow + y.TapAt(row, i);
#pragma unroll
      for (int j = 0; j < kTileX; ++j) {
        line == 0 ? void(results[i][j] = lines[j]) : results[i][j].Take(lines[j]);
        const bool is_complete = line == Z::kWindow * Y::kWindow - 1;
        if (is_complete && y.HasOutput(i) && x.HasOutput(j)) finish(i, j, results[i][j]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    pool_forward(Tensor<const T> inputs, Tensor<T> outputs, Tensor<unsigned char> residuals) {
  const Share<Z::kOutputs, Span<Y, kTileY>::kTiles, Span<X, kTileX>::kTiles> own;
  if (own.item >= kBatch) return;
  const Span<Z, 1> z(own.tile.z);
  const Span<Y, kTileY> y(own.tile.y);
  const Span<X, kTileX> x(own.tile.x);
  const T* corner = Opaque(inputs + Inputs::At(own.item, {z.start, y.start, x.start}, own.channel));
  const long long first = Outputs::At(own.item, {z.output, y.output, x.output}, own.channel);
  T* results = outputs + first;

  if constexpr (!kIsMax) {
    Reduce<Sums>(corner, z, y, x, [&](int i, int j, Sums sums) {
      const Wide weight = Weight({z.output, y.output + i, x.output + j});
      for (Wide& value : sums.values) value *= weight;
      Store(results + Outputs::Offset({0, i, j}), Pack<T>(sums.values));
    });
  } else {
    Tap* taps = reinterpret_cast<Tap*>(residuals.data()) + first;
    bool are_taps_right = true;
    Reduce<Maxima<T>>(corner, z, y, x, [&](int i, int j, const Maxima<T>& maxima) {
      Store(results + Outputs::Offset({0, i, j}), maxima.Values());
      if (!kTraining) return;
      Store(taps + Outputs::Offset({0, i, j}), maxima.TapsFrom(TapNumber(0, i * Y::kStride, 0)));
      are_taps_right &= maxima.AreTapsRight();
    });
    if (are_taps_right) return;

#pragma unroll 1
    for (int number = 0; number < kTileY * kTileX * kWidth; ++number) {
      int i = number;
      const int channel = TakeDigit<kWidth>(i), j = TakeDigit<kTileX>(i);
      if (!y.HasOutput(i) || !x.HasOutput(j)) continue;
      const long long at = Outputs::Offset({0, i, j}) + channel;
      const Wide maximum = Widen(results[at]);
      if (maximum > -Infinity()) continue;
      const T* image = inputs + Inputs::At(own.item, {}, own.channel + channel);
      taps[at] = FindTap(image, {z.output, y.output + i, x.output + j}, maximum);
    }
  }
}
