// A team takes a band of kBand classes of one frame. It adds up the flows of each class's labels in
// fixed point, so the order of the atomic additions does not change the bits.
#include "ops/ctc/softmax.cuh"

// Fixed, kBand

constexpr int kBands = CeilDiv(kClasses, kBand);
constexpr Wide kUnit = Fixed(1) << (8 * sizeof(Fixed) - 2);

struct alignas(16) Bins {
  Fixed of_team[kThreads / kLanes][kBand];
};

extern "C" __global__ void __launch_bounds__(kThreads)
    ctc_gradient(Tensor<const T> logits, Tensor<const bool> is_frame, Tensor<const int> all_labels,
                 Tensor<const Wide> softmaxes, Tensor<const Wide> flows,
                 Tensor<const Wide> cotangents, Tensor<T> gradient) {
  Index rest = Team();
  const int begin = TakeDigit<kBands>(rest) * kBand, end = min(begin + kBand, kClasses);
  const long long item = rest, row = rest / kFrames;
  const bool counts = item < kItems && is_frame[item];
  Fixed* bins = SharedMemory<Bins>().of_team[threadIdx.x / kLanes];
  for (int i = Lane(); i < kBand; i += kLanes) bins[i] = 0;
  __syncwarp();

  const int* labels = all_labels + row * kLabels;
  Wide on_labels = 0;
#pragma unroll 4
  for (int i = Lane(); i < (counts ? kLabels : 0); i += kLanes) {
    const Wide flow = __ldg(flows + item * kLabels + i);
    const int label = __ldg(labels + i);
    on_labels += flow;
    if (flow * kUnit >= 1 && begin <= label && label < end) {
      atomicAdd(bins + label - begin, Fixed(flow * kUnit));
    }
  }
  on_labels = SumOverLanes<kLanes>(on_labels);
  __syncwarp();
  if (item >= kItems) return;

  const Wide total = !counts ? 0 : on_labels == on_labels ? 1 : on_labels;
  As<const Softmax>(softmaxes)[item].WriteGradient(
      logits + item * kClasses, gradient + item * kClasses, begin, end, cotangents[row], total,
      [&](int i) { return i == kBlank ? 1 - on_labels : bins[i - begin] * (1 / kUnit); });
}
