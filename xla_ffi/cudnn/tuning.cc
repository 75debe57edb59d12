#include "cudnn/tuning.h"

#include <cstdio>
#include <fstream>
#include <unordered_map>

namespace jax_cudnn_ops {
namespace {

std::mutex mutex;
std::string tuning_folder;
std::unordered_map<size_t, int64_t> choices;
int64_t timed = 0;

std::string GpuName() {
  CUdevice device;
  char name[256];
  JCO_DRIVER(cuCtxGetDevice, &device);
  JCO_DRIVER(cuDeviceGetName, name, sizeof(name), device);
  return name;
}

}  // namespace

void SetTuningFolder(std::string folder) {
  const std::lock_guard lock(mutex);
  tuning_folder = std::move(folder);
}

TuningRecord::TuningRecord(const PlanRequest& request) {
  Json key = {GpuName(), JCO_CUDNN_SYMBOL(cudnnGetVersion)(),
              JCO_CUDNN_SYMBOL(cudnnGetCudartVersion)(), request.parameters,
              request.workspace_bytes};
  for (const View& view : request.tensors) {
    key.push_back({static_cast<int>(view.type.cudnn), view.dims, view.strides, view.alignment});
  }
  key_ = std::hash<std::string>()(key.dump());
  const std::lock_guard lock(mutex);
  if (!tuning_folder.empty()) path_ = std::filesystem::path(tuning_folder) / std::to_string(key_);
}

std::optional<int64_t> TuningRecord::Read() const {
  const std::lock_guard lock(mutex);
  if (const auto known = choices.find(key_); known != choices.end()) return known->second;
  std::ifstream file(path_);
  int64_t candidate;
  // Without the newline, another process is still writing.
  if (file >> candidate && file.get() == '\n') return candidate;
  return std::nullopt;
}

void TuningRecord::Write(int64_t candidate) const {
  const std::lock_guard lock(mutex);
  choices[key_] = candidate;
  ++timed;
  if (path_.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(path_.parent_path(), error);
  if (error || !(std::ofstream(path_) << candidate << std::endl)) {
    std::fprintf(stderr, "jax_cudnn_ops: could not write %s\n", path_.c_str());
  }
}

int64_t PlansTimed() {
  const std::lock_guard lock(mutex);
  return timed;
}

}  // namespace jax_cudnn_ops
