// A scan whose steps multiply by fixed matrices, which stay in registers throughout.
//
// A team of kBlocks blocks takes kRows rows through every step. Each block owns kUnits of the
// kSize units, and each of its first threads the cell of one unit of one row. A step alternates
// between the cells' arithmetic and stages, in which all warps multiply.
#include "ops/scan/stages.cuh"

// PARAMETERS, ARGUMENTS and Body, as source.py describes them
#include "generated"

__forceinline__ void Run(Body& body, Body::Shared& shared, const Place& place, bool has_cell) {
  constexpr int kRowTiles = CeilDiv(kAllRows, kRows);
  body.has_cell = has_cell;
#pragma unroll 1
  for (int tile = place.team; tile < kMatrices * kRowTiles; tile += kTeams) {
    const int matrix = tile / kRowTiles, row = tile % kRowTiles * kRows + place.row;
    body.is_real = has_cell && row < kAllRows && place.column < kSize;
    body.ForEachStage(shared, [&](auto& stage, auto&, auto* weights, auto*) {
      stage.Start(weights, 1LL * matrix * kBlocks + place.block, has_cell, body.is_real);
    });
    body.Start(matrix, min(row, kAllRows - 1), min(place.column, kSize - 1));

    // The loads of a step and the work that needs no carry both happen in earlier steps' waits.
    // A step takes less time than a load from memory, so inputs are fetched into L2 before that.
    Body::Known next = body.Prepare(body.Load(Time(0)));
    Body::Inputs inputs = body.Load(Time(min(1, kSteps - 1)));
#pragma unroll kIsCooperative ? 1 : 2
    for (int step = 0; step < kSteps; ++step) {
      const Body::Known now = next;
      body.Step(Time(step), now, [&] {
        // The branch keeps the assembler from moving a use of the old inputs behind the new loads,
        // where it would wait for those. A gradient has more to prepare, and gains from mixing.
        if (kIsFenced && !body.is_real) return;
        next = body.Prepare(inputs);
        inputs = body.Load(Time(min(step + 2, kSteps - 1)));
        if (step > 0) body.Flush(Time(step - 1));
        if (step % kSector == 0) {
          body.Prefetch(Time(min(step + kSector + place.unit % kSector, kSteps - 1)));
        }
      });
    }
    body.Flush(Time(kSteps - 1));
    body.Finish();
    if constexpr (kTeams == kMatrices * kRowTiles) break;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) scan_cell(PARAMETERS) {
  auto& shared = SharedMemory<Body::Shared>();
  Body body{ARGUMENTS};
  const Place place;
  body.ForEachStage(
      shared, [&](auto& stage, auto& memory, auto*, auto* board) { stage.Open(memory, board); });
  // Each kind of warp gets a loop of its own, which has no branches to stop the scheduler.
  if (place.has_cell) {
    Run(body, shared, place, true);
  } else {
    Run(body, shared, place, false);
  }
  body.ForEachStage(shared, [](auto& stage, auto&, auto*, auto*) { stage.Close(); });
}
