// A block's threads as rows across a slab of adjacent channels, and their sums over those rows.
#include "runtime/common.cuh"

// T; kSlab, kWidth (a thread's channels), kThreads; and those of the file that includes this one
#include "constants"

using Wide = WideOf<T>;
using Channels = Wide[kWidth];

constexpr int kLanes = kSlab / kWidth, kRows = kThreads / kLanes;

// This thread's place. If the lanes do not divide the block, the last threads have none.
int Row() { return threadIdx.x / kLanes; }
int Column() { return threadIdx.x % kLanes * kWidth; }
bool HasRow() { return kThreads % kLanes == 0 || Row() < kRows; }

struct SlabSums {
  alignas(16) Wide terms[2][kRows][kSlab];
  Wide sums[2][kSlab];
};

// Leaves in `shared.sums`, from `first` on, each channel's sum of the rows' terms. All threads call
// it.
template <typename... Terms>
void SumOverRows(SlabSums& shared, int first, const Terms&... terms) {
  int which = first;
  if (HasRow()) (Store(&shared.terms[which++][Row()][Column()], Pack<Wide>(terms)), ...);
  __syncthreads();
  for (int i = threadIdx.x; i < sizeof...(terms) * kSlab; i += kThreads) {
    Wide sum = 0;
#pragma unroll 8
    for (int row = 0; row < kRows; ++row) sum += shared.terms[first + i / kSlab][row][i % kSlab];
    shared.sums[first + i / kSlab][i % kSlab] = sum;
  }
  __syncthreads();
}
