// The transducer's loss, and if kTraining each node's flows.
#include "ops/ctc/lattice.cuh"
#include "ops/ctc/transducer.cuh"

struct Row {
  Labels labels;
  Emissions* nodes;
  Wide* loss;
  Flows* flows;
};

struct Column {
  Column(const Row& row, int index) : row(row), index(index) {}

  bool Has(int step) const { return index < kColumns && unsigned(step - index) < kFrames; }
  Emissions& Node(int step) const { return row.nodes[Skewed(step, index)]; }
  // What came to the node from the column before. It takes the place of the emissions.
  Wide& Share(int step) const { return Node(step).blank.mantissa; }

  const Row& row;
  const int index;
};

struct Forward : Column {
  using Column::Column;
  using Input = Emissions;

  static Weight Nothing() { return Weight::Zero(); }

  Emissions Load(int step) const { return Has(step) ? Node(step) : Emissions::OfPadding(); }

  void Step(int step, Emissions emissions, Weight before) {
    const Junction node = Join(staying, before);
    staying = node.weight * emissions.blank;
    message = node.weight * emissions.label;
    if (kTraining && Has(step)) Share(step) = node.share;
  }

  void EndChunk() { staying.Rescale(), message.Rescale(); }

  void Finish() const {
    if (row.labels.EndAt(index)) *row.loss = -staying.Log();
  }

  Weight staying = index == 0 ? Weight::One() : Weight::Zero(), message = Weight::Zero();
};

struct Backward : Column {
  using Column::Column;
  using Input = Wide;

  static Wide Nothing() { return 0; }

  Wide Load(int step) const { return Has(step) ? Share(step) : 0; }

  void Step(int step, Wide share, Wide after) {
    if (Has(step)) row.flows[1LL * (step - index) * kColumns + index] = {staying, after};
    message = (staying + after) * share;
    staying += after - message;
  }

  void EndChunk() const {}
  void Finish() const {}

  Wide staying = row.labels.EndAt(index), message = 0;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    transducer_lattice(Tensor<const int> labels, Tensor<Wide> nodes, Tensor<Wide> edges,
                       Tensor<Wide> losses, Tensor<Wide> flows) {
  const long long number = blockIdx.x, node = number * kFrames * kColumns;
  const Row row = {{labels + number * kLabels},
                   As<Emissions>(nodes) + node,
                   losses + number,
                   As<Flows>(flows) + node};
  Sweep<Direction::kForward, Forward>(row, edges.data());
  if (kTraining) Sweep<Direction::kBackward, Backward>(row, edges.data());
}
