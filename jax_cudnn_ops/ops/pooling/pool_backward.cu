// A thread takes a tile of pixels, and gathers from the windows over it. So nothing is added
// atomically, and the bits repeat.
#include "ops/pooling/pool.cuh"

// One axis of a tile. Tiles are counted from the start of the padding.
template <typename A>
struct Span {
  static constexpr int kFirst = A::kPadding / A::kTile, kWindows = CeilDiv(A::kWindow, A::kStride);
  static constexpr long long kCount = CeilDiv(A::kPadding + A::kSize, A::kTile) - kFirst;

  explicit Span(Index number) : tile(number + kFirst) {}

  Index Pixel(int offset) const { return tile * A::kTile - A::kPadding + offset; }

  // Windows are counted back from the last one that starts at or before the tile.
  Index Output(int back) const {
    return (A::kTile == A::kStride ? tile : tile / A::kStride) - back;
  }
  Index TapAt(int back, int offset) const {
    return (A::kTile == A::kStride ? offset : tile % A::kStride) + back * A::kStride;
  }

  Index tile;
};

constexpr int kPixels = Z::kTile * Y::kTile * X::kTile;
constexpr int kWindows = Span<Z>::kWindows * Span<Y>::kWindows * Span<X>::kWindows;

extern "C" __global__ void __launch_bounds__(kThreads)
    pool_backward(Tensor<const T> dy, Tensor<const unsigned char> residuals, Tensor<T> dx) {
  Index item = Index(blockIdx.x) * kThreads + threadIdx.x;
  const Index channel = kWidth * TakeDigit<kVectors>(item);
  const Point tile = TakePoint<Span<Z>::kCount, Span<Y>::kCount, Span<X>::kCount>(item);
  if (item >= kBatch) return;
  const Span<Z> z(tile.z);
  const Span<Y> y(tile.y);
  const Span<X> x(tile.x);

  Wide sums[kPixels][kWidth] = {};
#pragma unroll Unrolling(kWindows)
  for (int window = 0; window < kWindows; ++window) {
    const Point back = TakePoint<Span<Z>::kWindows, Span<Y>::kWindows, Span<X>::kWindows>(+window);
    const Point output = {z.Output(back.z), y.Output(back.y), x.Output(back.x)};
    const bool exists = Outputs::Hold(output);
    Vector<T, kWidth> values = {};
    Vector<Tap, kWidth> chosen = {};
    if (exists) {
      const Index at = Outputs::At(item, output, channel);
      values = Load<kWidth>(dy + at);
      if (kIsMax) chosen = Load<kWidth>(reinterpret_cast<const Tap*>(residuals.data()) + at);
    }
    const Wide factor = kIsMax || !exists ? 1 : 1 / Divisor(output);
#pragma unroll
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      const Point offset = TakePoint<Z::kTile, Y::kTile, X::kTile>(+pixel);
      const Point tap = {z.TapAt(back.z, offset.z), y.TapAt(back.y, offset.y),
                         x.TapAt(back.x, offset.x)};
      if (tap.z >= Z::kWindow || tap.y >= Y::kWindow || tap.x >= X::kWindow) continue;
      for (int i = 0; i < kWidth; ++i) {
        if (!kIsMax || chosen[i] == TapNumber(tap)) sums[pixel][i] += Widen(values[i]) * factor;
      }
    }
  }

#pragma unroll
  for (int number = 0; number < kPixels; ++number) {
    const Point offset = TakePoint<Z::kTile, Y::kTile, X::kTile>(+number);
    const Point pixel = {z.Pixel(offset.z), y.Pixel(offset.y), x.Pixel(offset.x)};
    if (Inputs::Hold(pixel)) Store(dx + Inputs::At(item, pixel, channel), Pack<T>(sums[number]));
  }
}
