// Resizes (batch, Z, Y, X, channels) by a banded matrix along each axis, which axis.py tabulates.
// The gradient is the same kernel with the transposes' tables.
//
// A thread takes kWidth channels of a column of Y::kTile adjacent outputs. It resizes each row of
// inputs under them along Z and X once, and adds that to all the outputs that weigh the row.
#include "runtime/common.cuh"

// The outputs of a tile weigh no more than a span of adjacent inputs.
template <long long inputs, long long outputs, int span, int tile>
struct Axis {
  static constexpr long long kInputs = inputs, kOutputs = outputs, kTiles = CeilDiv(outputs, tile);
  static constexpr int kSpan = span, kTile = tile;
};

// T, Index; Z, Y, X; kBatch, kChannels, kWidth; kThreads; kUnrolledLoads
#include "constants"

using Wide = WideOf<T>;

// For a loop whose body has so many loads.
constexpr int Unrolling(long long turns, long long loads) {
  return loads >= kUnrolledLoads ? 1 : Least(turns, kUnrolledLoads / loads);
}

// One tile's part of a table. An axis that keeps its size has no table.
template <typename A>
class Taps {
 public:
  Taps(const int* starts, const Wide* weights, Index tile)
      : start(kIsKept ? tile : __ldg(starts + tile)),
        weights_(weights + tile * A::kSpan * A::kTile) {}

  // An input's weight in each output.
  Vector<Wide, A::kTile> operator[](int tap) const {
    if constexpr (kIsKept) {
      return Pack<Wide>({Wide(1)});
    } else {
      return Load<A::kTile>(weights_ + Index(tap) * A::kTile);
    }
  }

  const Index start;

 private:
  static constexpr bool kIsKept = A::kInputs == A::kOutputs;

  const Wide* weights_;
};

// A weight of zero keeps out a NaN.
template <typename Values>
void AddWeighted(Wide (&sums)[kWidth], Wide weight, const Values& values) {
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const Wide sum = sums[i] + weight * Widen(values[i]);
    sums[i] = weight == 0 ? sums[i] : sum;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    resize(Tensor<const T> x, Tensor<const int> z_starts, Tensor<const Wide> z_weights,
           Tensor<const int> y_starts, Tensor<const Wide> y_weights, Tensor<const int> x_starts,
           Tensor<const Wide> x_weights, Tensor<T> y) {
  Index item = Index(blockIdx.x) * kThreads + threadIdx.x;
  const Index channel = kWidth * TakeDigit<kChannels / kWidth>(item);
  const Index column = TakeDigit<X::kTiles>(item);
  const Index tile = TakeDigit<Y::kTiles>(item);
  const Index slice = TakeDigit<Z::kTiles>(item);
  if (item >= kBatch) return;

  const Taps<Z> slices(z_starts.data(), z_weights.data(), slice);
  const Taps<Y> rows(y_starts.data(), y_weights.data(), tile);
  const Taps<X> columns(x_starts.data(), x_weights.data(), column);
  constexpr Index kRow = X::kInputs * kChannels, kSlice = Y::kInputs * kRow;
  const T* corner = x + ((item * Index(Z::kInputs) + slices.start) * kSlice + rows.start * kRow +
                         columns.start * kChannels + channel);

  Wide sums[Y::kTile][kWidth] = {};
#pragma unroll Unrolling(Y::kSpan, 1LL * Z::kSpan * X::kSpan)
  for (int j = 0; j < Y::kSpan; ++j) {
    Wide row[kWidth] = {};
#pragma unroll Unrolling(Z::kSpan, X::kSpan)
    for (int i = 0; i < Z::kSpan; ++i) {
      const T* first = corner + i * kSlice + j * kRow;
#pragma unroll Unrolling(X::kSpan, 1)
      for (int k = 0; k < X::kSpan; ++k) {
        AddWeighted(row, slices[i][0] * columns[k][0], Load<kWidth>(first + Index(k) * kChannels));
      }
    }
    const auto weights = rows[j];
#pragma unroll
    for (int r = 0; r < Y::kTile; ++r) AddWeighted(sums[r], weights[r], row);
  }

  constexpr Index kOutputRow = X::kOutputs * kChannels;
  const Index top = tile * Y::kTile;
  T* output = y + (((item * Index(Z::kOutputs) + slice) * Index(Y::kOutputs) + top) * kOutputRow +
                   column * kChannels + channel);
#pragma unroll
  for (int r = 0; r < Y::kTile; ++r) {
    if (Y::kOutputs % Y::kTile == 0 || top + r < Y::kOutputs) {
      Store(output + r * kOutputRow, Pack<T>(sums[r]));
    }
  }
}
