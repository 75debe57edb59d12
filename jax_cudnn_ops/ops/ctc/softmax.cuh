// The passes over the logits. A team of kLanes lanes takes one item: the classes of a frame, or of
// a node of the transducer's lattice.
#include "ops/ctc/weight.cuh"

// Index, kItems, kClasses, kWidth, kLanes

constexpr int kStride = kLanes * kWidth;
constexpr int kLoads = Least(CeilDiv(kClasses, kStride), kWidth > 2 ? 4 : 8);  // In flight at once.
constexpr Wide kLowest = sizeof(Wide) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308;

inline Index Team() { return Index(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes; }
inline int Lane() { return threadIdx.x % kLanes; }
inline Wide Exp(Wide x) { return Exp2(x * kLog2E); }

// Calls `f(first, values)` on this lane's part of a range of classes. `values[i][j]` is the logit
// of the class `first + i * kStride + j`, and -inf past the range.
template <Reuse reuse, typename F>
void ForEachPart(const T* logits, int begin, int end, F f) {
  for (int first = begin + Lane() * kWidth; first < end; first += kLoads * kStride) {
    Vector<T, kWidth> parts[kLoads] = {};
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * kStride < end) parts[i] = Load<kWidth, reuse>(logits + first + i * kStride);
    }
    Wide values[kLoads][kWidth];
    for (int i = 0; i < kLoads; ++i) {
      for (int j = 0; j < kWidth; ++j) {
        values[i][j] = first + i * kStride < end ? Widen(parts[i][j]) : -Infinity();
      }
    }
    f(first, values);
  }
}

// The two terms of the log-sum-exp stay apart, since their sum would round where logits are large.
struct alignas(2 * sizeof(Wide)) Softmax {
  // All of the warp must call it. Logits that do not count are not read.
  static Softmax Of(const T* logits, bool counts) {
    Wide top = kLowest, sum = 0;
    ForEachPart<Reuse::kLikely>(logits, 0, counts ? kClasses : 0, [&](int, const auto& values) {
      const Wide before = top;
      for (const auto& part : values) {
        for (const Wide x : part) top = fmax(top, x);
      }
      sum *= Exp(before - top);
      for (const auto& part : values) {
        for (const Wide x : part) sum += Exp(x - top);
      }
    });
    const Wide own = top;
    for (int distance = 1; distance < kLanes; distance *= 2) {
      top = fmax(top, __shfl_xor_sync(kAllLanes, top, distance));
    }
    return {top, log(SumOverLanes<kLanes>(sum * Exp(own - top)))};
  }

  Weight operator()(T logit) const { return Weight::OfLog(Widen(logit) - top - log_sum); }

  // For a range of classes, `scale * (total * probability - flow(class))`, where `total` is the sum
  // of the flows. With no flow at all, the logits are not read.
  template <typename Flow>
  void WriteGradient(const T* logits, T* gradient, int begin, int end, Wide scale, Wide total,
                     Flow flow) const {
    if (total == 0) {
      for (int first = begin + Lane() * kWidth; first < end; first += kStride) {
        Store(gradient + first, Vector<T, kWidth>{});
      }
      return;
    }
    const Wide factor = total * Exp(-log_sum);
    ForEachPart<Reuse::kNever>(logits, begin, end, [&](int first, auto& values) {
      for (int i = 0; i < kLoads; ++i, first += kStride) {
        if (first >= end) break;
        for (int j = 0; j < kWidth; ++j) {
          values[i][j] = scale * (factor * Exp(values[i][j] - top) - flow(first + j));
        }
        Store(gradient + first, Pack<T>(values[i]));
      }
    });
  }

  Wide top, log_sum;
};
