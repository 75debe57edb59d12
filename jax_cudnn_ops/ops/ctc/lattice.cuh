// The lattice of a row's alignments. It has a column for each count of the labels so far, and at
// each step a column depends only on itself and on the one before it.
//
// A forward pass finds the weight of the ways to each state, and notes each way's share wherever
// two meet. A backward pass sends a probability of 1 from the last state back along those shares.
// What flows through a state is its part of the gradient. If the forward pass keeps only the better
// of two ways, all of it flows along the likeliest alignment.
//
// A block takes a row, a thread a column, and a warp a tile of them. Tiles pass their edges on
// through memory, so each runs a little behind the last, and the block meets only once in a chunk
// of steps. A block with too few warps for all tiles takes them in strips.
#include "ops/ctc/weight.cuh"

// kSteps, which is a multiple of kChunk; kStrips

constexpr int kWarps = kThreads / kWarp, kTiles = kStrips * kWarps;
constexpr int kLag = 2;  // In chunks. A warp loads one while it computes the one before.

inline Wide FromLane(Wide x, int lane) { return __shfl_sync(kAllLanes, x, lane); }
inline Weight FromLane(Weight x, int lane) {
  return {FromLane(x.mantissa, lane), FromLane(x.exponent, lane)};
}

enum class Direction { kForward, kBackward };

// `Column(row, index)` is what a thread holds in one pass:
//
//   Nothing()                   the message that the first column gets
//   Load(step)                  the `Input` of a step, which may lie past the lattice
//   Step(step, input, message)  takes the message that the column before had after its last step
//   EndChunk(), Finish()
//
// `all_edges` has room for kTiles * kSteps weights of each row.
template <Direction direction, typename Column, typename Row>
void Sweep(const Row& row, Wide* all_edges) {
  using Message = decltype(Column::Nothing());
  struct Chunk {
    typename Column::Input inputs[kChunk];
    Message edge[kChunk];
  };
  constexpr bool is_forward = direction == Direction::kForward;
  constexpr int chunks = kSteps / kChunk;
  const auto in_order = [](int i, int count) { return is_forward ? i : count - 1 - i; };

  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  auto* edges = reinterpret_cast<Message*>(all_edges + 2LL * blockIdx.x * kTiles * kSteps);
  for (int tile = warp; tile < kTiles; tile += kWarps) {
    Column column(row, in_order(tile * kWarp + lane, kTiles * kWarp));
    Message* edge = edges + 1LL * tile * kSteps;
    const bool reads_edge = kTiles > 1 && lane == 0 && tile > 0;
    const bool writes_edge = kTiles > 1 && lane == kWarp - 1;
    Chunk next = {};
    for (int i = 0; i < kChunk; ++i) next.edge[i] = Column::Nothing();

    for (int chunk = -1 - kLag * warp; chunk < chunks + kLag * (kWarps - 1 - warp); ++chunk) {
      const Chunk now = next;
      const int first = chunk * kChunk;
      if (-1 <= chunk && chunk < chunks - 1) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          next.inputs[i] = column.Load(in_order(first + kChunk + i, kSteps));
          if (reads_edge) next.edge[i] = (edge - kSteps + first + kChunk)[i];
        }
      }
      if (0 <= chunk && chunk < chunks) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          if (writes_edge) (edge + first)[i] = column.message;
          const Message passed = FromLane(column.message, lane - 1);
          column.Step(in_order(first + i, kSteps), now.inputs[i], lane ? passed : now.edge[i]);
        }
        column.EndChunk();
      }
      __syncthreads();
    }
    column.Finish();
  }
}
