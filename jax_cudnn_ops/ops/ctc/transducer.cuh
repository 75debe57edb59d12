// The transducer's lattice has a node for each frame and column. A blank leads from there to the
// next frame, and the column's label to the next column. A step is a diagonal.
#include "ops/ctc/weight.cuh"

struct alignas(16) Emissions {
  // A node that does not count lets the column's weight pass.
  static Emissions OfPadding() { return {Weight::One(), Weight::Zero()}; }

  Weight blank, label;
};

// The probabilities that an alignment leaves a node by each of its ways.
struct alignas(2 * sizeof(Wide)) Flows {
  Wide blank, label;
};

// Where a row keeps a node, so that a diagonal's lie side by side.
inline long long Skewed(unsigned step, int column) {
  return 1LL * (step % kFrames) * kColumns + column;
}
