// Which of a graph's candidate plans was the fastest, kept on disk for later processes.
#pragma once

#include <filesystem>
#include <optional>

#include "plan/plan.h"

namespace jax_cudnn_ops {

// With an empty one, nothing is kept.
void SetTuningFolder(std::string folder);

// Every candidate is right, so a record that is lost or stale costs only time.
class TuningRecord {
 public:
  explicit TuningRecord(const PlanRequest& request);

  std::optional<int64_t> Read() const;
  void Write(int64_t candidate) const;

 private:
  std::filesystem::path path_;
};

}  // namespace jax_cudnn_ops
