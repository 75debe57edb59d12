// Who keeps a plan alive. Executables own theirs, since their CUDA graphs point into them.
#pragma once

#include "plan/plan.h"

namespace jax_cudnn_ops {

// A plan built to answer a question while lowering waits in the cache for its first execution.
enum class Purpose { kQuestion, kExecution };

// Returns the plan for `description`, building it unless it is alive.
std::shared_ptr<const Plan> GetPlan(Device& device, const Json& description, size_t workspace_bytes,
                                    Purpose purpose);

// Lets the latest plans outlive their executables. For a test suite, which drops each at once.
void KeepLatestPlans();

int64_t PlansBuilt();
int64_t PlansAlive();

}  // namespace jax_cudnn_ops
