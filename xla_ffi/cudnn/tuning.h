// Which of a graph's candidate plans was the fastest, kept for the other GPUs of its kind, and on
// disk for later processes.
#pragma once

#include <filesystem>
#include <optional>

#include "plan/plan.h"

namespace jax_cudnn_ops {

// With an empty one, nothing is kept on disk.
void SetTuningFolder(std::string folder);

// Every candidate is right, so a record that is lost or stale costs only time.
class TuningRecord {
 public:
  explicit TuningRecord(const PlanRequest& request);

  std::optional<int64_t> Read() const;
  void Write(int64_t candidate) const;

 private:
  size_t key_;
  std::filesystem::path path_;
};

int64_t PlansTimed();

}  // namespace jax_cudnn_ops
