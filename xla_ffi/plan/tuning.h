// The timing of a plan's candidates. The outcome is kept for the other GPUs of its kind, and on
// disk for later processes.
#pragma once

#include <functional>
#include <optional>

#include "plan/plan.h"

namespace jax_cudnn_ops {

// All that a plan for `request` depends on, as a key for the disk cache. `versions` are those of
// the libraries that build it.
std::string ProblemKey(const PlanRequest& request, const Json& versions);

// An outcome that is lost costs only time.
class Tuning {
 public:
  // Enqueues a candidate, and says whether it could.
  using Enqueue = std::function<bool(int64_t candidate, const Launch& launch)>;

  Tuning(const PlanRequest& request, const std::string& problem);

  std::optional<int64_t> Remembered() const;
  // Finds and remembers the fastest. There is none if the GPU has no room to time them in. With a
  // `witness`, a candidate must write what that one does to the last tensor.
  std::optional<int64_t> Race(const std::vector<int64_t>& candidates, const Enqueue& enqueue,
                              std::optional<int64_t> witness = std::nullopt) const;

 private:
  const PlanRequest& request_;
  const std::string key_;
};

int64_t PlansTimed();

}  // namespace jax_cudnn_ops
