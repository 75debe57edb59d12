// A scan whose threads need nothing of one another beyond their warp. Each keeps its part of the
// carry in registers. A step is far shorter than a load, so inputs come kAhead steps at a time,
// while the steps before them run.
#include "ops/scan/steps.cuh"

// PARAMETERS, ARGUMENTS and Body, as source.py describes them
#include "generated"

constexpr int kBatch = kAhead ? kAhead : 1, kOdd = kSteps % kBatch;

template <int count>
struct Batch {
  __forceinline__ Batch(const Body& body, int first) {
#pragma unroll
    for (int i = 0; i < count; ++i) inputs[i] = body.Load(Time(first + i));
  }

  __forceinline__ void Run(Body& body, int first) const {
#pragma unroll
    for (int i = 0; i < count; ++i) body.Step(Time(first + i), body.Prepare(inputs[i]), [] {});
  }

  Body::Inputs inputs[count];
};

extern "C" __global__ void __launch_bounds__(kThreads) scan_elementwise(PARAMETERS) {
  const long long lane = 1LL * blockIdx.x * kThreads + threadIdx.x;
  Body body{ARGUMENTS, kLanes % kThreads == 0 || lane < kLanes, true};
  body.Start(0, body.is_real ? lane : kLanes - 1, 0);
  if constexpr (kAhead == 0) {
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      if (step + 1 < kSteps) body.Prefetch(Time(step + 1));
      Batch<1>(body, step).Run(body, step);
    }
  } else {
    Batch<kBatch> next(body, kOdd);
    if constexpr (kOdd > 0) Batch<kOdd ? kOdd : 1>(body, 0).Run(body, 0);
#pragma unroll 1
    for (int first = kOdd; first < kSteps; first += kBatch) {
      const Batch<kBatch> now = next;
      if (first + kBatch < kSteps) next = Batch<kBatch>(body, first + kBatch);
#pragma unroll
      for (int i = 0; i < kBatch * kPrefetches; i += kSector) {
        body.Prefetch(Time(min(first + 2 * kBatch + i + int(threadIdx.x % kSector), kSteps - 1)));
      }
      now.Run(body, first);
    }
  }
  body.Finish();
}
