// What one custom call does: a list of cuDNN routines over views of its buffers.
// docs/internals.md gives the format.
#pragma once

#include <map>
#include <mutex>
#include <string_view>
#include <vector>

#include "plan/plan_cache.h"
#include "plan/replay.h"

namespace jax_cudnn_ops {

class Program {
 public:
  // Checks that every view lies inside its buffer. Needs no GPU.
  explicit Program(std::string_view text);

  // Throws `Unsupported` unless every step has a plan on `device`.
  void Try(Device& device) const;
  // Builds the plans for `device`. After the first call it is a look-up.
  void Prepare(Device& device);
  // Records a graph, if `RunReplayed` has seen these buffers before.
  void PrepareReplay(Device& device, const std::vector<Buffer>& buffers);
  // `buffers` holds the operands, the results and, last, the workspace.
  void Run(Device& device, CUstream stream, const std::vector<Buffer>& buffers);
  // The same from a CUDA graph of its own. `stream` must not be under capture.
  void RunReplayed(Device& device, CUstream stream, const std::vector<Buffer>& buffers);

 private:
  using Plans = std::vector<std::shared_ptr<const Plan>>;

  struct Prepared {
    Plans plans;
    Replay replay;  // Guarded by the device's launching handle.
  };
  struct BufferType {
    ElementType element;
    int64_t elements;
  };
  struct Binding {
    size_t buffer;
    int64_t byte_offset;
    int64_t alignment;
  };
  struct Step {
    Json plan;
    std::vector<Binding> bindings;
  };

  Step ParseStep(const Json& step) const;
  void CheckBuffers(const std::vector<Buffer>& buffers) const;
  Plans GetPlans(Device& device, Purpose purpose) const;
  Prepared& PreparedFor(Device& device);
  void RunGroups(const Plans& plans, cudnnHandle_t handle, CUstream stream,
                 const std::vector<Buffer>& buffers, int64_t first, int64_t count) const;
  Replay::Enqueue Enqueuer(const Plans& plans, cudnnHandle_t handle) const;
  size_t WorkspaceBytes() const { return buffers_.back().elements; }

  std::vector<BufferType> buffers_;
  std::vector<Step> steps_;
  bool uses_cudnn_ = false;
  std::mutex mutex_;
  std::map<int, Prepared> prepared_;
};

}  // namespace jax_cudnn_ops
