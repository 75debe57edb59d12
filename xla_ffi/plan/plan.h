// A routine or a kernel made ready for one set of tensors on one GPU.
#pragma once

#include <memory>
#include <vector>

#include "device/device.h"
#include "plan/json.h"
#include "plan/view.h"

namespace jax_cudnn_ops {

// An operand or result. Each has a leading axis of groups, and the program runs once per group.
struct Buffer {
  char* data;
  XLA_FFI_DataType dtype;
  int64_t groups;
  int64_t elements;
};

struct Launch {
  cudnnHandle_t handle;
  CUstream stream;
  std::vector<void*> tensors;
  void* workspace;
  size_t workspace_bytes;
};

struct Groups {
  int64_t count;
  std::vector<int64_t> byte_strides;  // From each tensor of a group to the same of the next.
};

class Plan {
 public:
  virtual ~Plan() = default;
  // Enqueues the work. It may be captured, so it must not allocate or synchronise.
  virtual void Run(const Launch& launch) const = 0;
  // The same for several groups, of which `first` is the first. By default they take turns.
  virtual void RunGroups(Launch first, const Groups& groups) const;
};

struct ShortOfWorkspace : Unsupported {
  ShortOfWorkspace(size_t needed, size_t given);

  size_t needed;
};

struct PlanRequest {
  const Json& parameters;
  const Views& tensors;
  size_t workspace_bytes;
  Device& device;
  cudnnHandle_t handle;  // Null unless the routine `UsesCudnn`.

  // Throws `ShortOfWorkspace` unless the call has this much workspace.
  void NeedWorkspace(size_t bytes) const;
};

using Planner = std::unique_ptr<Plan>(const PlanRequest&);

Planner PlanCtc, PlanGraph, PlanKernel, PlanRnn;
Planner PlanActivation, PlanCarry, PlanOpTensor, PlanReduce, PlanTransform, PlanZero;
Planner PlanDivisiveNorm, PlanGrid, PlanLrn, PlanPool, PlanSampler, PlanSoftmax;

Planner* FindPlanner(const Json& routine);
bool UsesCudnn(const Json& routine);

// Of cuDNN's graphs, from the disk cache.
int64_t PlansLoaded();

}  // namespace jax_cudnn_ops
