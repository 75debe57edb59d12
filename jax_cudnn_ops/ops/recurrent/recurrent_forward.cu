// In each step, a block computes its own units' gates from all of `h`, and sends those units' new
// `h` to every block.
#include "ops/recurrent/recurrent_cells.cuh"
#include "ops/recurrent/recurrent_product.cuh"

struct Shared {
  Operands<kAllUnits> h[2];
  Sums<kOwnGates> from_h[2];
  alignas(16) T outgoing[kThreads / kWarp][2][16];
  Exchange exchange;
};

void Publish(Shared& shared, const Place& place, int step, Wide h) {
  auto& all = shared.h[step & 1].at;
  const T value = AsOperand(place.is_real ? h : 0);
  if constexpr (kBlocks == 1) {
    all[place.row][place.unit] = value;
  } else {
    // A warp has 16 units of two rows, which go out 16 bytes at a time.
    constexpr int kWidth = 16 / sizeof(T), kMessages = 32 / kWidth * kBlocks;
    auto& outgoing = shared.outgoing[threadIdx.x / kWarp];
    outgoing[place.row % 2][place.unit % 16] = value;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kMessages; first += kWarp) {
      int message = first + threadIdx.x % kWarp;
      if (kMessages % kWarp != 0 && message >= kMessages) break;
      const int unit = kWidth * TakeDigit<16 / kWidth>(message), row = TakeDigit<2>(message);
      shared.exchange.Send(step, message,
                           &all[place.row / 2 * 2 + row][place.hidden / 16 * 16 + unit],
                           reinterpret_cast<const Vector<T, kWidth>&>(outgoing[row][unit]));
    }
  }
}

// `w_hh` is (directions, blocks, own gates, all units), and the biases (directions, gates, hidden).
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    recurrent_forward(Tensor<const T> projected, Tensor<const T> w_hh, Tensor<const T> b_ih,
                      Tensor<const T> b_hh, Tensor<const unsigned char> flags,
                      Tensor<const Hidden> h, Tensor<const Wide> c, Tensor<T> y,
                      Tensor<Hidden> last_h, Tensor<Wide> last_c, Tensor<T> residuals) {
  Shared& shared = SharedMemory<Shared>();
  const Place place;
  const Product<kOwnGates, kAllUnits> product(w_hh + (place.direction * kBlocks + place.block) *
                                                         kOwnGates * kAllUnits);

  State state = {};
  Wide x_bias[kGates] = {}, h_bias[kGates] = {};
  if (place.is_real) {
    state = {Widen(h[place.Index()]), kCell == Cell::kLstm ? c[place.Index()] : 0};
    for (int gate = 0; gate < kGates; ++gate) {
      const int at = (place.direction * kGates + gate) * kHidden + place.hidden;
      x_bias[gate] = Widen(b_ih[at]);
      h_bias[gate] = Widen(b_hh[at]);
    }
  }
  shared.exchange.Open();
  if (place.has_cell) Publish(shared, place, 0, state.h);

  const bool is_reversed = place.direction;
  const T* const first = projected + place.Index(kGates);
  Cursor<const T, kGates * kCellsPerStep> inputs(first, is_reversed);
  Cursor<const T, kGates * kCellsPerStep> ahead(first + place.unit % kGates * kHidden, is_reversed);
  Cursor<const unsigned char, kBatch> own_flags(flags + place.batch_row, is_reversed);
  Cursor<T, kCellsPerStep> outputs(y + place.Index(), is_reversed);
  Cursor<T, kSlopes * kCellsPerStep> saved(residuals + kSlopes * place.Index(), is_reversed);
  for (int step = 0; step < kLookAhead; ++step) ahead.Next();

#pragma unroll 2
  for (int step = 0; step < kSteps; ++step) {
    Vector<T, 1> x[kGates] = {};
    int flag = 0;
    if (place.is_real) {
      const T* const gates = inputs.Next();
      for (int gate = 0; gate < kGates; ++gate) x[gate] = Load<1>(gates + gate * kHidden);
      if (kHasFlags) flag = *own_flags.Next();
      if (step + kLookAhead < kSteps) PrefetchToL2(ahead.Next());
    }

    auto& sums = shared.from_h[step & 1];
    shared.exchange.Await(step, kRows * kAllUnits * sizeof(T));
    product(shared.h[step & 1],
            [&](int row, int output, const auto& four) { Store(&sums(row, output), four); });
    __syncthreads();
    if (!place.has_cell) continue;

    Wide from_x[kGates], from_h[kGates];
    for (int gate = 0; gate < kGates; ++gate) {
      from_x[gate] = Widen(x[gate][0]) + x_bias[gate];
      from_h[gate] =
          (flag & kReset ? 0 : sums(place.row, gate * kUnits + place.unit)) + h_bias[gate];
    }
    Slopes slopes;
    const State next = StepForward(flag & kReset ? State{} : state, from_x, from_h, slopes);
    if (!(flag & kPadding)) state = next;
    if (step + 1 < kSteps) Publish(shared, place, step + 1, state.h);
    if (place.is_real) {
      *outputs.Next() = Narrow<T>(flag & kPadding ? 0 : state.h);
      if (kTraining) Store(saved.Next(), slopes);
    }
  }

  if (place.is_real) {
    last_h[place.Index()] = Narrow<Hidden>(state.h);
    if (kCell == Cell::kLstm) last_c[place.Index()] = state.c;
  }
  shared.exchange.Close();
}
