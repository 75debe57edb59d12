// Finds out whether a plan's float32 products keep all their bits.
#pragma once

#include "plan.h"

namespace jax_cudnn_ops {

// Every float32 matmul plan carries the tensor-core note, though cuBLAS runs many without TF32.
// So this tries the plan, on memory of its own. Its last tensor must be a sum of products of the
// others. Throws `Unsupported` if the plan rounds them, or if there is no memory for the trial.
void RequireExactProducts(const Plan& plan, const PlanRequest& request);

}  // namespace jax_cudnn_ops
