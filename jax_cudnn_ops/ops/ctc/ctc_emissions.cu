// The probabilities of the blank and of each label in each frame. In a padded frame, the blank's
// mantissa is zero and the rest is left unwritten.
#include "ops/ctc/softmax.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    ctc_emissions(Tensor<const T> all_logits, Tensor<const bool> is_frame,
                  Tensor<const int> all_labels, Tensor<Wide> softmaxes, Tensor<Wide> blanks,
                  Tensor<Wide> cells) {
  const long long item = Team();
  const bool counts = item < kItems && is_frame[item];
  const T* logits = all_logits + item * kClasses;
  const Softmax softmax = Softmax::Of(logits, counts);
  if (item < kItems && Lane() == 0) {
    As<Softmax>(softmaxes)[item] = softmax;
    As<Weight>(blanks)[item] = counts ? softmax(logits[kBlank]) : Weight{};
  }
  if (!counts) return;

  const Labels labels{all_labels + 1LL * (Team() / kFrames) * kLabels};
#pragma unroll 4
  for (int column = Lane(); column < kColumns; column += kLanes) {
    const int label = labels[column];
    const Weight weight = softmax(Load<1>(logits + label)[0]);
    As<Weight>(cells)[item * kColumns + column] = label == kBlank ? Weight::Zero() : weight;
  }
}
