// In each step, a block takes the gradient of its own gates back to all of `h`, and sends each
// block that block's part of it. The parts are added in a fixed order.
#include "ops/recurrent/recurrent_cells.cuh"
#include "ops/recurrent/recurrent_product.cuh"

struct Shared {
  Operands<kOwnGates> d_from_h[2];
  Sums<kUnits> d_h[2][kBlocks];
  Exchange exchange;
};

// `w_hh` is (directions, blocks, all units, own gates). The gradient of a gate's product with `h`
// is that in `d_projected`, but for a GRU's last gate, which goes to `d_candidate`.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    recurrent_backward(Tensor<const T> residuals, Tensor<const T> w_hh,
                       Tensor<const unsigned char> flags, Tensor<const T> d_y,
                       Tensor<const Hidden> d_last_h, Tensor<const Wide> d_last_c,
                       Tensor<T> d_projected, Tensor<T> d_candidate, Tensor<Hidden> d_h,
                       Tensor<Wide> d_c) {
  Shared& shared = SharedMemory<Shared>();
  const Place place;
  const Product<kAllUnits, kOwnGates> product(w_hh + (place.direction * kBlocks + place.block) *
                                                         kOwnGates * kAllUnits);

  const bool is_reversed = !place.direction;
  const T* const first = residuals + kSlopes * place.Index();
  Cursor<const T, kSlopes * kCellsPerStep> saved(first, is_reversed), saved_ahead = saved;
  Cursor<const T, kCellsPerStep> seeds(d_y + place.Index(), is_reversed), seeds_ahead = seeds;
  Cursor<const unsigned char, kBatch> own_flags(flags + place.batch_row, is_reversed);
  Cursor<T, kGates * kCellsPerStep> outputs(d_projected + place.Index(kGates), is_reversed);
  Cursor<T, kCellsPerStep> candidates(d_candidate + place.Index(), is_reversed);
  for (int round = 0; round < kLookAhead; ++round) saved_ahead.Next(), seeds_ahead.Next();

  State d = {};
  if (place.is_real) {
    d = {Widen(d_last_h[place.Index()]), kCell == Cell::kLstm ? d_last_c[place.Index()] : 0};
  }
  Slopes slopes = {};
  Vector<T, 1> d_output = {};
  int flag = 0;
  const auto load = [&](int round) {
    if (!place.is_real || round == kSteps) return;
    slopes = Load<kSlopes>(saved.Next());
    d_output = Load<1>(seeds.Next());
    if (kHasFlags) flag = *own_flags.Next();
    if (round + kLookAhead < kSteps) {
      PrefetchToL2(saved_ahead.Next());
      PrefetchToL2(seeds_ahead.Next());
    }
  };
  load(0);
  shared.exchange.Open();

#pragma unroll 2
  for (int round = 0; round < kSteps; ++round) {
    Wide d_from_x[kGates], d_from_h[kGates];
    if (place.has_cell) {
      const bool is_live = place.is_real && !(flag & kPadding), is_reset = flag & kReset;
      const State old = StepBackward({d.h + Widen(d_output[0]), d.c}, slopes, d_from_x, d_from_h);
      if (is_live) d = is_reset ? State{} : old;
      for (int gate = 0; gate < kGates; ++gate) {
        if (!is_live) d_from_x[gate] = d_from_h[gate] = 0;
        shared.d_from_h[round & 1].at[place.row][gate * kUnits + place.unit] =
            AsOperand(is_reset ? 0 : d_from_h[gate]);
      }
    }
    __syncthreads();
    load(round + 1);

    auto& parts = shared.d_h[round & 1];
    product(shared.d_from_h[round & 1], [&](int row, int unit, const auto& four) {
      shared.exchange.Send(round, unit / kUnits, &parts[place.block](row, unit % kUnits), four);
    });
    if (place.is_real) {
      T* const gates = outputs.Next();
      for (int gate = 0; gate < kGates; ++gate) gates[gate * kHidden] = Narrow<T>(d_from_x[gate]);
      if (kCell == Cell::kGru) *candidates.Next() = Narrow<T>(d_from_h[kGates - 1]);
    }
    shared.exchange.Await(round, kRows * kAllUnits * sizeof(Wide));
    if (place.has_cell) {
      for (int block = 0; block < kBlocks; ++block) d.h += parts[block](place.row, place.unit);
    }
  }

  if (place.is_real) {
    d_h[place.Index()] = Narrow<Hidden>(d.h);
    if (kCell == Cell::kLstm) d_c[place.Index()] = d.c;
  }
  shared.exchange.Close();
}
