// A team finds the first of a frame's likeliest classes. NaN is the likeliest of all.
#include "ops/ctc/softmax.cuh"

struct Candidate {
  void Consider(Wide other_logit, int other) {
    const bool is_nan = logit != logit, is_other_nan = other_logit != other_logit;
    const bool is_tie = other_logit == logit || (is_nan && is_other_nan);
    if (is_tie ? other < index : other_logit > logit || is_other_nan) *this = {other_logit, other};
  }

  Wide logit;
  int index;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    ctc_best_classes(Tensor<const T> logits, Tensor<const bool> is_frame, Tensor<int> classes) {
  const long long item = Team();
  const int end = item < kItems && is_frame[item] ? kClasses : 0;
  Candidate best = {-Infinity(), 0};
  ForEachPart<Reuse::kNever>(logits + item * kClasses, 0, end, [&](int first, const auto& values) {
    for (int i = 0; i < kLoads; ++i) {
      for (int j = 0; j < kWidth; ++j) best.Consider(values[i][j], first + i * kStride + j);
    }
  });
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Wide logit = __shfl_xor_sync(kAllLanes, best.logit, distance);
    best.Consider(logit, __shfl_xor_sync(kAllLanes, best.index, distance));
  }
  if (item < kItems && Lane() == 0) classes[item] = best.index;
}
