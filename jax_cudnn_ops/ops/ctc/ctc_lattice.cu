// A step is a frame, and a column holds two states: a blank, and the label after it. At least one
// padded frame follows the last. There the two states in which an alignment may end meet.
#include "ops/ctc/lattice.cuh"

// kKeepsBest: whether to find the likeliest alignment's loss and path.
// kTraining: whether to find each label's probability in each frame.

// They take the place of the label's emission.
struct alignas(Weight) Shares {
  Wide from_before;  // Of the blank: what came from the column before.
  Wide entering;     // Of the label: what was not on it already.
};

struct Row {
  Labels labels;
  const Weight* blanks;
  Weight* cells;
  Wide *loss, *flows;
  int* path;
};

struct Column {
  Column(const Row& row, int index)
      : row(row),
        index(index),
        cells(row.cells + index),
        may_skip(row.labels[index] != row.labels[index - 1]) {}

  bool Has(int frame) const { return index < kColumns && frame < kFrames; }
  Weight& Cell(long long frame) const { return cells[frame * kColumns]; }

  const Row& row;
  const int index;
  Weight* const cells;
  const bool may_skip;  // The blank, which only equal labels need between them.
};

struct Forward : Column {
  using Column::Column;
  struct Input {
    Weight blank, label;
  };

  static Weight Nothing() { return Weight::Zero(); }

  Input Load(int frame) const {
    return {frame < kFrames ? row.blanks[frame] : Weight{}, Has(frame) ? Cell(frame) : Nothing()};
  }

  void Step(int frame, Input input, Weight before) {
    const Junction to_blank = Join<kKeepsBest>(blank, before);
    const Junction to_label = Join<kKeepsBest>(message, may_skip ? to_blank.weight : blank);
    const bool counts = input.blank.mantissa != 0;
    blank = counts ? to_blank.weight * input.blank : blank;
    message = counts ? to_label.weight * input.label : message;
    end = to_blank;
    const Shares shares = {counts ? to_blank.share : 0, counts ? to_label.share : 0};
    if ((kKeepsBest || kTraining) && Has(frame)) Cell(frame) = BitCast<Weight>(shares);
  }

  void EndChunk() { blank.Rescale(), message.Rescale(); }

  void Finish() const {
    if (!row.labels.EndAt(index)) return;
    *row.loss = -end.weight.Log();
    SharedMemory<Wide>() = end.share;
  }

  Weight blank = index == 0 ? Weight::One() : Weight::Zero();
  Weight message = Weight::Zero();  // The label's weight.
  Junction end;
};

struct Backward : Column {
  using Input = Shares;

  Backward(const Row& row, int index) : Column(row, index) {
    if (!row.labels.EndAt(index)) return;
    message = SharedMemory<Wide>();
    blank = 1 - message;
  }

  static Wide Nothing() { return 0; }

  Shares Load(int frame) const { return BitCast<Shares>(Has(frame) ? Cell(frame) : Weight{}); }

  void Step(int frame, Shares shares, Wide after) {
    label += after;
    if (index < kLabels && frame < kFrames) {
      if (kTraining) (row.flows + index)[1LL * frame * kLabels] = label;
      if (kKeepsBest && label > 0) row.path[frame] = own_class;
    }
    const Wide entering = label * shares.entering;
    message = (blank + (may_skip ? entering : 0)) * shares.from_before;
    label -= entering;
    blank += entering - message;
  }

  void EndChunk() const {}
  void Finish() const {}

  const int own_class = row.labels[index];
  Wide blank = 0, label = 0, message = 0;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    ctc_lattice(Tensor<const int> labels, Tensor<const Wide> blanks, Tensor<Wide> cells,
                Tensor<Wide> edges, Tensor<Wide> losses, Tensor<Wide> flows, Tensor<int> paths) {
  const long long number = blockIdx.x, frame = number * kFrames;
  const Row row = {{labels + number * kLabels},
                   As<const Weight>(blanks) + frame,
                   As<Weight>(cells) + frame * kColumns,
                   losses + number,
                   flows + frame * kLabels,
                   paths + frame};
  if (kKeepsBest) {
    for (int t = threadIdx.x; t < kFrames; t += kThreads) row.path[t] = kBlank;
  }
  Sweep<Direction::kForward, Forward>(row, edges.data());
  if (kKeepsBest || kTraining) {
    __syncthreads();
    Sweep<Direction::kBackward, Backward>(row, edges.data());
  }
}
