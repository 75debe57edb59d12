// An eight-bit convolution of (batch, Z, Y, X, channels) and the steps after it, as a product on
// the tensor cores of the filters and the pixels under each window.
//
// It is made for short sums, which are bound by memory. A warp takes 64 features of four tiles of 8
// pixels. It loads both factors straight into registers, and the cache serves what warps share.
//
// The order of a sum is free, so in each *step* a lane takes 16 adjacent channels. The order of the
// filters is free too, so a lane ends with 8 adjacent features. `native.py` packs them to match.
//
// With groups, a warp reads the *span* of channels that its features need, and its filters are zero
// between one group's channels and another's features.
#include "ops/common/activations.cuh"

template <long long size, long long outputs, long long window, long long stride, long long dilation,
          long long padding>
struct Axis {
  static constexpr long long kSize = size, kOutputs = outputs, kWindow = window;
  static constexpr bool kIsPadded =
      padding > 0 || (outputs - 1) * stride + (window - 1) * dilation - padding >= size;

  // These two take the last digit of the number of a pixel or a tap.
  template <typename Index>
  static Index TakeCorner(Index& pixel) {
    return TakeDigit<outputs>(pixel) * Index(stride) - Index(padding);
  }
  template <typename Index>
  static Index TakeOffset(Index& tap) {
    return TakeDigit<window>(tap) * Index(dilation);
  }
  template <typename Index>
  static bool Holds(Index place) {
    return !kIsPadded || IsBelow(place, size);
  }
};

// T, Sum, Residual, Result, Index; Z, Y, X; kBatch, kChannels, kFeatures; kSpan, kGroupChannels,
// kGroupFeatures; kScales, kBiases and kResidualScales (each 0, 1 or kFeatures), kHasResidual,
// kActivation, kCoef; kThreads, kResidentBlocks, kAcross (the warps of a block that share pixels),
// kAhead (the steps being loaded)
#include "constants"

constexpr int kTiles = 4, kWarpFeatures = 64, kWidth = 8, kChunk = 16;
constexpr long long kPixels = kBatch * Z::kOutputs * Y::kOutputs * X::kOutputs;
constexpr int kChunks = Z::kWindow * Y::kWindow * X::kWindow * kSpan / kChunk;
constexpr int kSteps = CeilDiv(kChunks, 4), kParts = CeilDiv(kFeatures, kWarpFeatures);

template <typename A, typename B>
constexpr bool kIsSame = false;
template <typename A>
constexpr bool kIsSame<A, A> = true;

// A place in x.
struct Point {
  Index z, y, x, element;

  static Point At(Index item, Index z, Index y, Index x, Index channel) {
    const Index pixel = ((item * Index(Z::kSize) + z) * Index(Y::kSize) + y) * Index(X::kSize) + x;
    return {z, y, x, pixel * kChannels + channel};
  }
  // Of the window of a pixel of the result.
  static Point Corner(Index pixel) {
    const Index x = X::TakeCorner(pixel), y = Y::TakeCorner(pixel), z = Z::TakeCorner(pixel);
    return At(pixel, z, y, x, 0);
  }
  // From a window's corner.
  static Point Offset(Index chunk) {
    const Index channel = TakeDigit<kSpan / kChunk>(chunk) * kChunk;
    const Index x = X::TakeOffset(chunk), y = Y::TakeOffset(chunk), z = Z::TakeOffset(chunk);
    return At(0, z, y, x, channel);
  }
};

// As `_spans` in `native.py`.
Index StartOfSpan(int part) {
  if constexpr (kSpan == kChannels) return 0;
  const Index needed = Index(part * kWarpFeatures / kGroupFeatures) * kGroupChannels;
  return min(needed / kChunk * kChunk, Index(kChannels - kSpan));
}

void LoadChunks(uint4 (&chunks)[kTiles], const T* x, const Point (&corners)[kTiles], int chunk) {
  const Point offset = Point::Offset(chunk);
  for (int i = 0; i < kTiles; ++i) {
    const Point& corner = corners[i];
    const bool is_data = (kChunks % 4 == 0 || chunk < kChunks) && Z::Holds(corner.z + offset.z) &&
                         Y::Holds(corner.y + offset.y) && X::Holds(corner.x + offset.x);
    chunks[i] = is_data ? Load<kChunk>(x + (corner.element + offset.element)).words[0] : uint4{};
  }
}

// A scale or a bias, for a lane's features.
template <int count>
Vector<float, kWidth> LoadTerm(const float* term, int feature, float absent) {
  if constexpr (count > 1) return Load<kWidth>(term + feature);
  float same[kWidth];
  for (float& each : same) each = count ? __ldg(term) : absent;
  return Pack<float, kWidth>(same);
}

template <typename To>
Vector<To, kWidth> Saturate(float (&x)[kWidth]) {
  if constexpr (sizeof(To) == 1) {
    return {{{NarrowFour(To(), x), NarrowFour(To(), x + 4)}}};
  } else {
    if constexpr (kIsSame<To, Half>) {
      for (float& each : x) each = -Larger(-Larger(each, -65504.f), -65504.f);
    }
    return Pack<To, kWidth>(x);
  }
}

template <typename From>
void Unpack(float (&wide)[kWidth], const Vector<From, kWidth>& x) {
  if constexpr (sizeof(From) == 1) {
    WidenFour(From(), wide, x.words[0].x);
    WidenFour(From(), wide + 4, x.words[0].y);
  } else {
    for (int i = 0; i < kWidth; ++i) wide[i] = Widen(x[i]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    quantized_conv(Tensor<const T> x, Tensor<const T> filters, Tensor<const float> scale,
                   Tensor<const float> bias, Tensor<const Residual> residual,
                   Tensor<const float> residual_scale, Tensor<Result> y) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  Index block = blockIdx.x;
  const int part = TakeDigit<kParts / kAcross>(block) * kAcross + warp % kAcross;
  const Index first = (block * (kThreads / kWarp / kAcross) + warp / kAcross) * kTiles * 8;
  if (first >= kPixels) return;

  const T* const span = x.data() + StartOfSpan(part);
  Point corners[kTiles];
  for (int i = 0; i < kTiles; ++i) {
    corners[i] = Point::Corner(min(first + 8 * i + lane / 4, Index(kPixels - 1)));
  }
  uint4 chunks[kAhead][kTiles];
  for (int step = 0; step < kAhead; ++step) {
    LoadChunks(chunks[step], span, corners, 4 * step + lane % 4);
  }

  // A lane's results are two pixels of each tile.
  const int feature = part * kWarpFeatures + lane / 4 * kWidth;
  const auto pixel_of = [&](int i) { return first + i / 2 * 8 + lane % 4 * 2 + i % 2; };
  const auto place_of = [&](int i) { return pixel_of(i) * kFeatures + feature; };
  const bool has_features = kFeatures % kWarpFeatures == 0 || feature < kFeatures;
  const auto is_result = [&](int i) {
    return kPixels % (8 * kTiles) == 0 || pixel_of(i) < kPixels;
  };
  for (int i = 0; kHasResidual && i < 2 * kTiles; ++i) {
    if (has_features && is_result(i)) PrefetchToL2(residual + place_of(i));
  }

  Sum sums[kTiles][kWidth / 2][4] = {};
  const T* const own = filters + (1LL * part * kSteps * kWidth * kWarp + lane) * kChunk;
#pragma unroll kSteps <= (kAhead > 1 ? 16 : 4) ? kSteps : 1  // More would spill.
  for (int start = 0; start < kSteps; start += kAhead) {
#pragma unroll
    for (int slot = 0; slot < kAhead; ++slot) {
      const int step = start + slot;
      if (kSteps % kAhead && step >= kSteps) break;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const uint4 a = Load<kChunk>(own + (step * kWidth + j) * kWarp * kChunk).words[0];
        for (int i = 0; i < kTiles; ++i) {
          const uint4& b = chunks[slot][i];
          MultiplyAdd(T(), sums[i][j % 4], a, j < 4 ? uint2{b.x, b.y} : uint2{b.z, b.w});
        }
      }
      if (step + kAhead < kSteps) {
        LoadChunks(chunks[slot], span, corners, 4 * (step + kAhead) + lane % 4);
      }
    }
  }

  if (!has_features) return;
  const auto scales = LoadTerm<kScales>(scale.data(), feature, 1);
  const auto biases = LoadTerm<kBiases>(bias.data(), feature, -0.f);
  const auto residual_scales = LoadTerm<kResidualScales>(residual_scale.data(), feature, 1);
  Vector<Residual, kWidth> residuals[2 * kTiles];
  for (int i = 0; kHasResidual && i < 2 * kTiles; ++i) {
    if (is_result(i)) residuals[i] = Load<kWidth, Reuse::kNever>(residual + place_of(i));
  }
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    if (!is_result(i)) continue;
    Sum exact[kWidth];
    for (int j = 0; j < kWidth; ++j) exact[j] = sums[i / 2][j / 2][j % 2 * 2 + i % 2];
    if constexpr (kIsSame<Result, int>) {
      Store(y + place_of(i), BitCast<Vector<Result, kWidth>>(exact));
    } else {
      float values[kWidth], addends[kWidth];
      if constexpr (kHasResidual) Unpack(addends, residuals[i]);
      for (int j = 0; j < kWidth; ++j) {
        float value = float(exact[j]) * scales[j] + biases[j];
        if constexpr (kHasResidual) value += addends[j] * residual_scales[j];
        values[j] = kActivation == Activation::kRelu  // One instruction, and not two.
                        ? Larger(value, 0.f)
                        : Activate<kActivation>(value, float(kCoef)).value;
      }
      Store(y + place_of(i), Saturate<Result>(values));
    }
  }
}
