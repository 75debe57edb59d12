// `grid_sample`, as reference.py defines it. kLanes threads share a point of the grid, and
// each takes kWidth channels at a time.
#include "runtime/common.cuh"

enum class Mode { kNearest, kBilinear, kBicubic };
enum class Padding { kZeros, kBorder, kReflection };

// Image, Grid, Result, Index; kMode, kPadding, kAlignsCorners, kChannelsFirst;
// kBatch, kRows, kColumns, kChannels, kPoints (of one item); kWidth, kLanes, kThreads;
// kWantsImage, kWantsGrid (backward only)
#include "constants"

using Wide = WideOf<Result>;

constexpr int kTaps = kMode == Mode::kNearest ? 1 : kMode == Mode::kBilinear ? 2 : 4;
constexpr Index kPixels = Index(kRows) * kColumns;

// The pixels around a point along one axis.
template <int size>
class Taps {
 public:
  explicit Taps(Wide given) {
    const Wide point = Nearer(given);
    Wide place = kAlignsCorners ? (point + 1) / 2 * (size - 1) : ((point + 1) * size - 1) / 2;
    Wide slope = Wide(size - kAlignsCorners) / 2;
    if (kMode != Mode::kBicubic) place = Confine(place, slope);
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
        pixel = Confine(start + (i - 1), unused);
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

  static Wide Confine(Wide place, Wide& slope) {
    if (kPadding == Padding::kReflection) {
      constexpr Wide kLow = kAlignsCorners ? 0 : -0.5, kSpan = size - kAlignsCorners;
      const Wide phase = kSpan == 0 ? 0 * place : fmod(fabs(place - kLow), 2 * kSpan);
      if ((place < kLow) == (phase < kSpan)) slope = -slope;
      place = kLow + (phase < kSpan ? phase : 2 * kSpan - phase);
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
      : point(Number() < kCount ? Number() : kCount - 1),
        is_real(Number() < kCount),
        columns(Widen(Load<2>(grid + 2 * point)[0])),
        rows(Widen(Load<2>(grid + 2 * point)[1])) {}

  template <typename Visit>
  void ForEachChannel(Visit visit) const {
    constexpr int kTurns = CeilDiv(kChannels, kLanes * kWidth);
#pragma unroll(kTurns < 4 ? kTurns : 4)
    for (int turn = 0; turn < kTurns; ++turn) {
      const int channel = (turn * kLanes + threadIdx.x % kLanes) * kWidth;
      if (is_real && channel < kChannels) visit(channel);
    }
  }

  bool IsInside(int i, int j) const { return (rows.pixels[i] | columns.pixels[j]) >= 0; }

  Index InImage(int i, int j, int channel) const {
    return At<kPixels>(Index(rows.pixels[i]) * kColumns + columns.pixels[j], channel);
  }
  Index InResult(int channel) const { return At<kPoints>(point % kPoints, channel); }

  Vector<Image, kWidth> Read(const Image* x, int i, int j, int channel) const {
    Vector<Image, kWidth> values = {};
    if (IsInside(i, j)) values = Load<kWidth>(x + InImage(i, j, channel));
    return values;
  }

  const Index point;
  const bool is_real;
  const Taps<kColumns> columns;
  const Taps<kRows> rows;

 private:
  static constexpr Index kCount = Index(kBatch) * kPoints;

  static Index Number() { return Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes; }

  template <Index pixels>
  Index At(Index pixel, int channel) const {
    const Index first = point / kPoints * (pixels * kChannels);
    return first + (kChannelsFirst ? channel * pixels + pixel : pixel * kChannels + channel);
  }
};
