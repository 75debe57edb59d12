// A block's threads as rows across a tile's adjacent channels, and their sums over those rows.
#include "runtime/common.cuh"

// T; kTileChannels, kWidth (a thread's channels), kThreads; and those of the file that includes
// this one
#include "constants"

using Wide = WideOf<T>;
using Channels = Wide[kWidth];

constexpr int kLanes = kTileChannels / kWidth, kRows = kThreads / kLanes;

// This thread's place. If the lanes do not divide the block, the last threads have none.
int Row() { return threadIdx.x / kLanes; }
int Column() { return threadIdx.x % kLanes * kWidth; }
bool HasRow() { return kThreads % kLanes == 0 || Row() < kRows; }

struct ChannelSums {
  alignas(16) Wide terms[2][kRows][kTileChannels];
  Wide sums[2][kTileChannels];
};

// Leaves in `shared.sums` each channel's sum of the rows' terms. All threads call it.
template <typename... Terms>
void SumOverRows(ChannelSums& shared, const Terms&... terms) {
  int which = 0;
  if (HasRow()) (Store(&shared.terms[which++][Row()][Column()], Pack<Wide>(terms)), ...);
  __syncthreads();
  for (int i = threadIdx.x; i < sizeof...(terms) * kTileChannels; i += kThreads) {
    Wide sum = 0;
#pragma unroll 8
    for (int row = 0; row < kRows; ++row)
      sum += shared.terms[i / kTileChannels][row][i % kTileChannels];
    shared.sums[i / kTileChannels][i % kTileChannels] = sum;
  }
  __syncthreads();
}
