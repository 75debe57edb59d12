// A recurrent layer in one launch for each pass, with `w_hh` in registers throughout.
//
// A cluster of kBlocks blocks takes kRows rows of the batch through every step of one direction.
// Each block owns kUnits of the hidden units, and each of its first threads one unit of one row. A
// step is a product by all warps, the cell by those threads, and one exchange between the blocks.
#include "runtime/common.cuh"

enum class Cell { kLstm, kGru, kTanh, kRelu };

// T, Hidden (of the first and last `h`); kCell, kClip (0 for none), kExact (no TF32); kSteps,
// kBatch, kDirections, kHidden; kHasFlags; kBlocks, kUnits, kRows, kThreads; kTraining (forward
// only)
#include "constants"

static_assert(kBlocks == 1 || kHasClusters,
              "For an older GPU, export under jco.options(compute_capability=(8, 0)).");

using Wide = WideOf<T>;

constexpr int kGates = kCell == Cell::kLstm ? 4 : kCell == Cell::kGru ? 3 : 1;
constexpr int kOwnGates = kGates * kUnits, kAllUnits = kBlocks * kUnits;
constexpr long long kCellsPerStep = 1LL * kBatch * kDirections * kHidden;
// How many steps ahead inputs are fetched into L2. A step takes less time than a load from memory.
constexpr int kLookAhead = 6;

// The bits of a step's flags.
constexpr int kPadding = 1, kReset = 2;

// The place of this thread's cell. Arrays are (steps, batch, directions, [gates,] hidden).
struct Place {
  Place() {
    // Pairs of rows lie side by side, as they come out of the tensor cores.
    int thread = threadIdx.x, cluster = blockIdx.x;
    row = TakeDigit<2>(thread);
    unit = TakeDigit<kUnits>(thread);
    row += 2 * thread;
    block = TakeDigit<kBlocks>(cluster);
    direction = TakeDigit<kDirections>(cluster);
    batch_row = cluster * kRows + row;
    hidden = block * kUnits + unit;
    has_cell = kRows * kUnits == kThreads || row < kRows;
    is_real = has_cell && batch_row < kBatch && hidden < kHidden;
  }

  // In an array without steps, with so many values for each unit.
  long long Index(int gates = 1) const {
    return (1LL * batch_row * kDirections + direction) * gates * kHidden + hidden;
  }

  int row, unit, block, direction, batch_row, hidden;
  bool has_cell;  // The same for all of a warp.
  bool is_real;   // The others only pad.
};

// Follows one element of an array through the steps, as a pass takes them.
template <typename Element, long long stride>
class Cursor {
 public:
  Cursor(Element* first, bool is_reversed)
      : at_(first + is_reversed * (kSteps - 1) * stride), step_(is_reversed ? -stride : stride) {}

  Element* Next() {
    Element* const now = at_;
    at_ += step_;
    return now;
  }

 private:
  Element* at_;
  long long step_;
};

// Signals that what the cluster's blocks have sent to this one is there. Rounds alternate between
// two buffers, since a block can be one round ahead of another.
class Exchange {
 public:
  void Open() {
    if constexpr (kBlocks > 1) {
      if (threadIdx.x < 2) mailboxes_[threadIdx.x].Open();
      SyncCluster();
    }
  }

  template <typename Item, int n>
  void Send(int round, int block, Item* place, const Vector<Item, n>& x) {
    if constexpr (kBlocks > 1) {
      for (int i = 0; i < x.kWords; ++i) {
        mailboxes_[round & 1].Send(block, reinterpret_cast<uint4*>(place) + i, x.words[i]);
      }
    } else {
      Store(place, x);
    }
  }

  void Await(int round, int bytes) {
    if constexpr (kBlocks > 1) {
      if (threadIdx.x == 0) mailboxes_[round & 1].Expect(bytes);
      mailboxes_[round & 1].Await(round >> 1);
    } else {
      __syncthreads();
    }
  }

  // A block's shared memory must outlive all that was sent to it.
  void Close() {
    if constexpr (kBlocks > 1) SyncCluster();
  }

 private:
  Mailbox mailboxes_[2];
};
