// `grid_sample` of images or volumes, as reference.py defines it. kLanes threads share a point of
// the grid, and each takes kWidth channels at a time.
#include "runtime/common.cuh"

enum class Mode { kNearest, kBilinear, kBicubic };
enum class Padding { kZeros, kBorder, kReflection };

// Image, Grid, Result, Index; kMode, kPadding, kAlignsCorners, kInPixels, kChannelsFirst;
// kRank, kBatch, kSlices, kRows, kColumns, kChannels, kPoints (of one item); kWidth, kLanes,
// kThreads; kWantsImage, kWantsGrid (backward only)
#include "constants"

using Wide = WideOf<Result>;

constexpr int kTaps = kMode == Mode::kNearest ? 1 : kMode == Mode::kBilinear ? 2 : 4;
constexpr int kAllTaps = kTaps * kTaps * (kRank == 3 ? kTaps : 1);
constexpr Index kPixels = Index(kSlices) * kRows * kColumns;

// Axes count as a point's coordinates do, from the innermost.
constexpr int Size(int axis) { return axis == 0 ? kColumns : axis == 1 ? kRows : kSlices; }

// One of all the taps around a point is this one along an axis.
constexpr int Along(int axis, int tap) {
  return tap / (axis == 0 ? 1 : axis == 1 ? kTaps : kTaps * kTaps) % kTaps;
}

// The pixels around a point along one axis.
class Taps {
 public:
  Taps() = default;

  __forceinline__ Taps(Wide given, int size) {
    const Wide point = Nearer(given);
    Wide place = kAlignsCorners ? (point + 1) / 2 * (size - 1) : ((point + 1) * size - 1) / 2;
    Wide slope = Wide(size - kAlignsCorners) / 2;
    if (kInPixels) place = point, slope = 1;
    if (kMode != Mode::kBicubic) place = Confine(place, size, slope);
    const Wide start = kMode == Mode::kNearest ? rint(place) : floor(place);
    const Wide fraction = place - start;
    for (int i = 0; i < kTaps; ++i) {
      Wide pixel = start + i;
      if (kMode == Mode::kNearest) {
        weights[i] = 1 + 0 * fraction;  // NaN unless the point is finite.
        slopes[i] = 0;
      } else if (kMode == Mode::kBilinear) {
        weights[i] = i ? fraction : 1 - fraction;
        slopes[i] = i ? slope : -slope;
      } else {
        Wide unused = 0;
        pixel = Confine(start + (i - 1), size, unused);
        SetCubic(i, fraction, slope);
      }
      const bool is_inside = pixel >= 0 && pixel <= size - 1;
      pixels[i] = is_inside ? min(int(pixel), size - 1) : -1;
    }
  }

  int pixels[kTaps];  // -1 outside the image.
  Wide weights[kTaps], slopes[kTaps];

 private:
  // So far out, its place in pixels would overflow. Only a border catches an infinite point.
  static Wide Nearer(Wide point) {
    constexpr Wide kFar = 1e20;
    const bool is_far = fabs(point) > kFar && (kPadding == Padding::kBorder || 0 * point == 0);
    return is_far ? copysign(kFar, point) : point;
  }

  static __forceinline__ Wide Confine(Wide place, int size, Wide& slope) {
    if (kPadding == Padding::kReflection) {
      const Wide low = kAlignsCorners ? 0 : -0.5, span = size - kAlignsCorners;
      const Wide phase = span == 0 ? 0 * place : fmod(fabs(place - low), 2 * span);
      if ((place < low) == (phase < span)) slope = -slope;
      place = low + (phase < span ? phase : 2 * span - phase);
    }
    if (kPadding == Padding::kZeros || !(place <= 0 || place >= size - 1)) return place;
    slope = 0;
    return place <= 0 ? 0 : size - 1;
  }

  void SetCubic(int i, Wide fraction, Wide slope) {
    constexpr Wide a = -0.75;
    const Wide d = i < 2 ? fraction + (1 - i) : (i - 1) - fraction;
    const bool is_near = i == 1 || i == 2;
    weights[i] =
        is_near ? ((a + 2) * d - (a + 3)) * d * d + 1 : ((a * d - 5 * a) * d + 8 * a) * d - 4 * a;
    slopes[i] = (i < 2 ? slope : -slope) *
                (is_near ? (3 * (a + 2) * d - 2 * (a + 3)) * d : (3 * a * d - 10 * a) * d + 8 * a);
  }
};

// This thread's point. Threads past the last one repeat it, so that their warp stays whole.
class Sample {
 public:
  explicit Sample(const Grid* grid)
      : point(Number() < kCount ? Number() : kCount - 1), is_real(Number() < kCount) {
    const auto coordinates = Load<kRank>(grid + kRank * point);
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) axes_[axis] = {Widen(coordinates[axis]), Size(axis)};
  }

  template <typename Visit>
  void ForEachChannel(Visit visit) const {
    constexpr int kTurns = CeilDiv(kChannels, kLanes * kWidth);
#pragma unroll Least(kTurns, kAllTaps > 16 ? 1 : 4)
    for (int turn = 0; turn < kTurns; ++turn) {
      const int channel = (turn * kLanes + threadIdx.x % kLanes) * kWidth;
      if (is_real && channel < kChannels) visit(channel);
    }
  }

  // A tap's weight, or its derivative by one coordinate.
  Wide Weight(int tap, int derived = -1) const {
    Wide product = 1;
    for (int axis = kRank - 1; axis >= 0; --axis) {
      const int i = Along(axis, tap);
      product *= axis == derived ? axes_[axis].slopes[i] : axes_[axis].weights[i];
    }
    return product;
  }

  bool IsInside(int tap) const {
    int signs = 0;
    for (int axis = 0; axis < kRank; ++axis) signs |= axes_[axis].pixels[Along(axis, tap)];
    return signs >= 0;
  }

  Index InImage(int tap, int channel) const {
    Index pixel = 0;
    for (int axis = kRank - 1; axis >= 0; --axis) {
      pixel = pixel * Size(axis) + axes_[axis].pixels[Along(axis, tap)];
    }
    return At<kPixels>(pixel, channel);
  }
  Index InResult(int channel) const { return At<kPoints>(point % kPoints, channel); }

  Vector<Image, kWidth> Read(const Image* x, int tap, int channel) const {
    Vector<Image, kWidth> values = {};
    if (IsInside(tap)) values = Load<kWidth>(x + InImage(tap, channel));
    return values;
  }

  const Index point;
  const bool is_real;

 private:
  static constexpr Index kCount = Index(kBatch) * kPoints;

  static Index Number() { return Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes; }

  template <Index pixels>
  Index At(Index pixel, int channel) const {
    const Index first = point / kPoints * (pixels * kChannels);
    return first + (kChannelsFirst ? channel * pixels + pixel : pixel * kChannels + channel);
  }

  Taps axes_[kRank];
};
