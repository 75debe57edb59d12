// The probabilities of the blank and of the next label at each node.
#include "ops/ctc/softmax.cuh"
#include "ops/ctc/transducer.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    transducer_emissions(Tensor<const T> all_logits, Tensor<const bool> is_frame,
                         Tensor<const int> all_labels, Tensor<Wide> softmaxes, Tensor<Wide> nodes) {
  const long long item = Team();
  Index rest = Team();
  const int column = TakeDigit<kColumns>(rest), frame = TakeDigit<kFrames>(rest);
  const long long row = rest;
  const Labels labels{all_labels + row * kLabels};
  const bool counts = item < kItems && is_frame[row * kFrames + frame] & labels.Reach(column);
  const T* logits = all_logits + item * kClasses;
  const int label = item < kItems ? labels[column] : kBlank;
  const Softmax softmax = Softmax::Of(logits, counts);
  if (item >= kItems || Lane() > 0) return;

  Emissions emissions = Emissions::OfPadding();
  if (counts) emissions = {softmax(logits[kBlank]), softmax(logits[label])};
  if (label == kBlank) emissions.label = Weight::Zero();
  As<Softmax>(softmaxes)[item] = softmax;
  As<Emissions>(nodes)[row * kFrames * kColumns + Skewed(frame + column, column)] = emissions;
}
