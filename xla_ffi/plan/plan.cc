#include "plan/plan.h"

namespace jax_cudnn_ops {

void Plan::RunGroups(Launch launch, const Groups& groups) const {
  const auto advance = [](void*& pointer, int64_t bytes) {
    pointer = static_cast<char*>(pointer) + bytes;
  };
  for (int64_t group = 0; group < groups.count; ++group) {
    Run(launch);
    for (size_t i = 0; i < launch.tensors.size(); ++i) {
      advance(launch.tensors[i], groups.byte_strides[i]);
    }
    advance(launch.workspace, launch.workspace_bytes);
  }
}

ShortOfWorkspace::ShortOfWorkspace(size_t needed, size_t given)
    : Unsupported("cuDNN needs " + std::to_string(needed) +
                  " bytes of workspace, and the call has " + std::to_string(given)),
      needed(needed) {}

void PlanRequest::NeedWorkspace(size_t bytes) const {
  if (bytes > workspace_bytes) throw ShortOfWorkspace(bytes, workspace_bytes);
}

Planner* FindPlanner(const Json& routine) {
  return Choose<Planner*>(routine, {{"activation", PlanActivation},
                                    {"carry", PlanCarry},
                                    {"ctc", PlanCtc},
                                    {"divisive_norm", PlanDivisiveNorm},
                                    {"graph", PlanGraph},
                                    {"grid", PlanGrid},
                                    {"kernel", PlanKernel},
                                    {"lrn", PlanLrn},
                                    {"op_tensor", PlanOpTensor},
                                    {"pool", PlanPool},
                                    {"reduce", PlanReduce},
                                    {"rnn", PlanRnn},
                                    {"sampler", PlanSampler},
                                    {"softmax", PlanSoftmax},
                                    {"transform", PlanTransform},
                                    {"zero", PlanZero}});
}

bool UsesCudnn(const Json& routine) { return routine != "kernel" && routine != "carry"; }

}  // namespace jax_cudnn_ops
