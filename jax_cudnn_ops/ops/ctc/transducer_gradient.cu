// A team writes the gradient of one node's logits.
#include "ops/ctc/softmax.cuh"
#include "ops/ctc/transducer.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    transducer_gradient(Tensor<const T> logits, Tensor<const bool> is_frame,
                        Tensor<const int> all_labels, Tensor<const Wide> softmaxes,
                        Tensor<const Wide> all_flows, Tensor<const Wide> cotangents,
                        Tensor<T> gradient) {
  const long long item = Team();
  if (item >= kItems) return;
  Index rest = Team();
  const int column = TakeDigit<kColumns>(rest), frame = TakeDigit<kFrames>(rest);
  const long long row = rest;
  const Labels labels{all_labels + row * kLabels};
  const int label = labels[column];
  const bool counts = is_frame[row * kFrames + frame] & labels.Reach(column);
  const Flows flows = As<const Flows>(all_flows)[item];
  const Softmax softmax = As<const Softmax>(softmaxes)[item];

  softmax.WriteGradient(logits + item * kClasses, gradient + item * kClasses, 0, kClasses,
                        cotangents[row], counts ? flows.blank + flows.label : 0, [&](int i) {
                          return i == kBlank ? flows.blank : i == label ? flows.label : 0;
                        });
}
