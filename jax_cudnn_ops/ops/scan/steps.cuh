// What both kernels of a scan know of its steps.
#include "ops/scan/scalars.cuh"

// kSteps, kIsReversed, kThreads
// scan_elementwise: kLanes; kAhead (0 if a step's inputs fill the registers), kPrefetches
// scan_cell: kMatrices, kAllRows, kSize; kTeams, kBlocks, kUnits, kRows, kIsCooperative, kIsFenced
#include "constants"

// So many adjacent threads mostly read one sector, so each can prefetch it for another step.
constexpr int kSector = 8;

// Where the arrays have the step that is so many after the first.
__forceinline__ int Time(int step) { return kIsReversed ? kSteps - 1 - step : step; }
