// CTC in log space, for the rows that cuDNN gets wrong. One block takes one row, and returns at
// once unless the row is marked.
#include "runtime/common.cuh"

// kFrames, kSymbols, kLabels, kThreads
#include "constants"

constexpr int kStates = 2 * kLabels + 1;
constexpr double kNever = -1e300;

double LogSumExp(double a, double b, double c) {
  const double top = fmax(a, fmax(b, c));
  return top + log(exp(a - top) + exp(b - top) + exp(c - top));
}

// A row's states: a blank, which is symbol 0, before each label and after the last.
struct States {
  const int* labels;
  int count;

  int Symbol(int state) const { return state % 2 ? labels[state / 2] : 0; }
  bool MaySkipTo(int state) const {
    return state >= 2 && state < count && Symbol(state) != Symbol(state - 2);
  }
};

// `scratch` holds (kFrames + 2) * kStates numbers for each row.
extern "C" __global__ void ctc_redo(Tensor<const unsigned char> marked,
                                    Tensor<const float> all_log_probs, Tensor<const int> labels,
                                    Tensor<const int> label_counts, Tensor<const int> frame_counts,
                                    Tensor<float> losses, Tensor<float> all_gradients,
                                    Tensor<unsigned char> scratch) {
  const long long row = blockIdx.x;
  if (!marked[row]) return;
  const States states{labels + row * kLabels, 2 * label_counts[row] + 1};
  const int frames = frame_counts[row], last = states.count - 1;
  const float* log_probs = all_log_probs + row * kFrames * kSymbols;
  float* gradients = all_gradients + row * kFrames * kSymbols;
  double* alpha = reinterpret_cast<double*>(scratch.data()) + row * (kFrames + 2) * kStates;
  double* beta = alpha + kFrames * kStates;  // Two frames, in turns.

  for (int t = 0; t < frames; ++t) {
    const double* before = alpha + (t - 1) * kStates;
    for (int s = threadIdx.x; s <= last; s += kThreads) {
      const double arrival = t == 0 ? (s < 2 ? 0 : kNever)
                                    : LogSumExp(before[s], s > 0 ? before[s - 1] : kNever,
                                                states.MaySkipTo(s) ? before[s - 2] : kNever);
      alpha[t * kStates + s] = arrival + log_probs[t * kSymbols + states.Symbol(s)];
    }
    __syncthreads();
  }
  const double* end = alpha + (frames - 1) * kStates;
  const double total = LogSumExp(end[last], last > 0 ? end[last - 1] : kNever, kNever);
  if (threadIdx.x == 0) losses[row] = -total;
  __syncthreads();

  // Each alpha becomes the probability of its state.
  for (int t = frames - 1; t >= 0; --t) {
    const double* after = beta + (t + 1) % 2 * kStates;
    for (int s = threadIdx.x; s <= last; s += kThreads) {
      const double departure = t == frames - 1
                                   ? (s >= last - 1 ? 0 : kNever)
                                   : LogSumExp(after[s], s < last ? after[s + 1] : kNever,
                                               states.MaySkipTo(s + 2) ? after[s + 2] : kNever);
      beta[t % 2 * kStates + s] = departure + log_probs[t * kSymbols + states.Symbol(s)];
      alpha[t * kStates + s] = exp(fmin(alpha[t * kStates + s] + departure - total, 0.0));
    }
    __syncthreads();
  }

  // One thread adds a frame's states in order, so the bits repeat.
  for (int t = threadIdx.x; t < frames; t += kThreads) {
    float* gradient = gradients + t * kSymbols;
    for (int k = 0; k < kSymbols; ++k) gradient[k] = expf(log_probs[t * kSymbols + k]);
    for (int s = 0; s <= last; ++s) gradient[states.Symbol(s)] -= alpha[t * kStates + s];
  }
}
