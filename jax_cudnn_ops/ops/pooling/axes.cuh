// Where the windows lie along one axis.
#include "runtime/common.cuh"

// One of the windows that may hold a pixel, and the pixel's place in it. Either may be out of
// range.
template <typename Index>
struct Holder {
  Index output;
  int tap;
};

// A mean counts the taps from `first` up to `stop`.
template <long long size, long long outputs, int window, int stride, int dilation, int padding,
          long long first, long long stop>
struct Sliding {
  static constexpr long long kSize = size, kOutputs = outputs;
  static constexpr int kWindow = window, kStride = stride, kDilation = dilation, kPadding = padding;
  static constexpr int kHolders = dilation == 1 ? CeilDiv(window, stride) : window;

  template <typename Index>
  static Index Start(Index output) {
    return output * stride - padding;
  }

  template <typename Index>
  static bool HasTap(Index, int) {
    return true;
  }

  template <typename Index>
  static Index Count(Index output) {
    constexpr long long kLast = (outputs - 1) * stride + (window - 1LL) * dilation - padding;
    if (first <= -padding && kLast < stop) return window;
    const auto taps_before = [start = Start(output)](Index end) {
      return min((max(end - start, Index(0)) + dilation - 1) / dilation, Index(window));
    };
    return taps_before(stop) - taps_before(first);
  }

  template <typename Index>
  static Holder<Index> HolderOf(Index pixel, int number) {
    const int back = kHolders - 1 - number;
    Index place = pixel + padding;
    if (dilation == 1) {
      const int rest = TakeDigit<stride>(place);
      return {place - back, rest + back * stride};
    }
    place -= Index(back) * dilation;
    return {place % stride == 0 ? place / stride : -1, back};
  }
};

// The bins of an adaptive pool. The largest has `window` pixels, and a pixel lies in at most
// `holders` of them.
template <long long size, long long outputs, int window, int holders>
struct Binned {
  static constexpr long long kSize = size, kOutputs = outputs;
  static constexpr int kWindow = window, kStride = 0, kDilation = 1, kPadding = 0;
  static constexpr int kHolders = holders;

  // `(i * a + extra) / b`, in 32 bits if they are enough.
  template <long long a, long long b>
  static int Rescale(unsigned i, unsigned extra = 0) {
    if ((size + 2) * (outputs + 2) < 1LL << 32) return (i * unsigned(a) + extra) / unsigned(b);
    return (i * a + extra) / b;
  }

  static int Start(int output) { return Rescale<size, outputs>(output); }
  static int Count(int output) {
    return Rescale<size, outputs>(output + 1, outputs - 1) - Start(output);
  }
  static bool HasTap(int output, int tap) { return tap < Count(output); }

  template <typename Index>
  static Holder<Index> HolderOf(Index pixel, int number) {
    const Index output = Rescale<outputs, size>(pixel) + Index(number);
    const bool holds = output < Rescale<outputs, size>(pixel + 1, size - 1);
    return {holds ? output : -1, holds ? int(pixel) - Start(output) : 0};
  }
};
