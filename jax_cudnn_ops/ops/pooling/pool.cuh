// Max and average pooling of (batch, Z, Y, X, channels). A thread takes kWidth channels.
#include "runtime/common.cuh"

// A tile is what one thread of the backward pass takes: 1 pixel, or a whole stride.
template <long long size, long long outputs, int window, int stride, int padding, int tile>
struct Axis {
  static constexpr long long kSize = size, kOutputs = outputs;
  static constexpr int kWindow = window, kStride = stride, kPadding = padding, kTile = tile;
};

enum class Count { kOne, kTaps, kPixels };

// T, Index, Tap (holds a place in a window); Z, Y, X; kBatch, kChannels, kWidth; kThreads;
// kIsMax, kDivisor (of a sum); kTraining (forward only)
#include "constants"

using Wide = WideOf<T>;

constexpr int kVectors = kChannels / kWidth, kTaps = Z::kWindow * Y::kWindow * X::kWindow;

constexpr int Unrolling(int turns) { return turns <= 32 ? turns : 8; }

struct Point {
  Index z, y, x;
};

// Splits off the last three digits, in these bases.
template <long long z, long long y, long long x, typename Number>
Point TakePoint(Number&& number) {
  Point point;
  point.x = TakeDigit<x>(number);
  point.y = TakeDigit<y>(number);
  point.z = TakeDigit<z>(number);
  return point;
}

// An array of images, seen from one item and channel.
template <long long z, long long y, long long x>
struct Images {
  static bool Hold(Point p) {
    return 0 <= p.z && p.z < z && 0 <= p.y && p.y < y && 0 <= p.x && p.x < x;
  }
  static Index At(Index item, Point p, Index channel) {
    return (((item * Index(z) + p.z) * Index(y) + p.y) * Index(x) + p.x) * kChannels + channel;
  }
};
using Inputs = Images<Z::kSize, Y::kSize, X::kSize>;
using Outputs = Images<Z::kOutputs, Y::kOutputs, X::kOutputs>;

template <typename A>
Index Start(Index output) {
  return output * A::kStride - A::kPadding;
}

template <typename A>
Index CountInside(Index output) {
  const Index start = Start<A>(output);
  return max(min(start + A::kWindow, Index(A::kSize)) - max(start, Index(0)), Index(0));
}

Wide Divisor(Point output) {
  if (kDivisor != Count::kPixels) return kDivisor == Count::kTaps ? kTaps : 1;
  return CountInside<Z>(output.z) * CountInside<Y>(output.y) * CountInside<X>(output.x);
}

int TapNumber(Point tap) { return (tap.z * Y::kWindow + tap.y) * X::kWindow + tap.x; }
