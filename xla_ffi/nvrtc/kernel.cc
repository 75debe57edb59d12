// The launch of a CUDA kernel of our own.
#include <algorithm>
#include <future>

#include "nvrtc/compiler.h"
#include "plan/tuning.h"

namespace jax_cudnn_ops {
namespace {

struct ModuleDeleter {
  void operator()(CUmodule module) const {
    Warn(JCO_DRIVER_SYMBOL(cuModuleUnload)(module), "cuModuleUnload");
  }
};

// As `Tensor` in runtime/common.cuh.
struct Argument {
  void* first;
  int64_t group_stride;
};

// The source defines the function `entry`, whose arguments are the tensors. One launch takes all
// groups, unless it is cooperative: then all its blocks must run at once.
class KernelPlan : public Plan {
 public:
  KernelPlan(const PlanRequest& request, int64_t tiling, int64_t blocks)
      : blocks_(blocks),
        threads_(Integer(request.parameters.at("threads"), 1, 1024)),
        cluster_(Integer(request.parameters.at("cluster"), 1, 16)),
        is_cooperative_(request.parameters.value("cooperative", false)) {
    Require(!is_cooperative_ || cluster_ == 1, "a cooperative launch has no clusters");
    Require(blocks_ % cluster_ == 0, "the blocks make whole clusters");
    for (const View& tensor : request.tensors) element_bytes_.push_back(tensor.type.bytes);
    if (cluster_ > 1 && ComputeCapability() < 90) {
      throw Unsupported("the kernel's clusters of blocks need compute capability 9.0");
    }
    CUmodule module;
    const std::string choice = tiling ? "#define TILING " + std::to_string(tiling) + "\n" : "";
    binary_ = CompileKernel(request.parameters.at("name").get<std::string>(),
                            choice + request.parameters.at("source").get<std::string>());
    JCO_DRIVER(cuModuleLoadData, &module, binary_->data());
    module_.reset(module);
    const std::string entry = request.parameters.value("entry", "kernel");
    JCO_DRIVER(cuModuleGetFunction, &function_, module, entry.c_str());
    if (cluster_ > 1) RequireRoomForACluster();
    if (is_cooperative_) RequireRoomForAllBlocks();
  }

  void Run(const Launch& launch) const override {
    RunGroups(launch, {1, std::vector<int64_t>(launch.tensors.size())});
  }

  void RunGroups(Launch launch, const Groups& groups) const override {
    const int64_t most_at_once = is_cooperative_ ? 1 : 65'535;
    std::vector<Argument> arguments(launch.tensors.size());
    std::vector<void*> addresses;
    for (Argument& argument : arguments) addresses.push_back(&argument);
    for (int64_t first = 0; first < groups.count; first += most_at_once) {
      for (size_t i = 0; i < arguments.size(); ++i) {
        const int64_t stride = groups.byte_strides[i];
        arguments[i] = {static_cast<char*>(launch.tensors[i]) + first * stride,
                        stride / element_bytes_[i]};
      }
      CUlaunchAttribute attribute;
      const CUlaunchConfig config =
          Configure(std::min(groups.count - first, most_at_once), launch.stream, attribute);
      JCO_DRIVER(cuLaunchKernelEx, &config, function_, addresses.data(), nullptr);
    }
  }

 private:
  // The result points to `attribute`.
  CUlaunchConfig Configure(unsigned groups, CUstream stream, CUlaunchAttribute& attribute) const {
    attribute = {};
    if (is_cooperative_) {
      attribute.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
      attribute.value.cooperative = 1;
    } else {
      attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      attribute.value.clusterDim = {cluster_, 1, 1};
    }
    const bool has_attribute = is_cooperative_ || cluster_ > 1;
    return {blocks_, groups, 1, threads_, 1, 1, 0, stream, &attribute, has_attribute};
  }

  void RequireRoomForAllBlocks() const {
    CUdevice device;
    int can_cooperate, multiprocessors, blocks_in_each;
    JCO_DRIVER(cuCtxGetDevice, &device);
    JCO_DRIVER(cuDeviceGetAttribute, &can_cooperate, CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH,
               device);
    JCO_DRIVER(cuDeviceGetAttribute, &multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
               device);
    JCO_DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks_in_each, function_, threads_,
               0);
    if (!can_cooperate || int64_t{multiprocessors} * blocks_in_each < blocks_) {
      throw Unsupported("this GPU does not run " + std::to_string(blocks_) + " blocks at once");
    }
  }

  void RequireRoomForACluster() const {
    JCO_DRIVER(cuFuncSetAttribute, function_, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
               1);
    CUlaunchAttribute attribute;
    const CUlaunchConfig config = Configure(1, nullptr, attribute);
    int clusters = 0;
    const CUresult status =
        JCO_DRIVER_SYMBOL(cuOccupancyMaxActiveClusters)(&clusters, function_, &config);
    if (status != CUDA_ERROR_INVALID_CLUSTER_SIZE) Check(status, "cuOccupancyMaxActiveClusters");
    if (clusters == 0) {
      throw Unsupported("this GPU runs no cluster of " + std::to_string(cluster_) + " blocks");
    }
  }

  unsigned blocks_, threads_, cluster_;
  bool is_cooperative_;
  std::vector<int64_t> element_bytes_;
  // Outlives the module, since debugging tools may read it late.
  std::shared_ptr<const std::string> binary_;
  std::unique_ptr<std::remove_pointer_t<CUmodule>, ModuleDeleter> module_;
  CUfunction function_;
};

// One for each tiling, compiled side by side. Those that the GPU refuses are null, but the first
// must be accepted, so that a refusal never depends on a timing.
std::vector<std::unique_ptr<Plan>> PlanAll(const PlanRequest& request,
                                           const std::vector<int64_t>& blocks) {
  const auto plan = [&](size_t tiling) -> std::unique_ptr<Plan> {
    const ContextScope scope(request.device.context);
    try {
      return std::make_unique<KernelPlan>(request, tiling, blocks[tiling]);
    } catch (const Unsupported&) {
      if (tiling == 0) throw;
      return nullptr;
    }
  };
  std::vector<std::future<std::unique_ptr<Plan>>> jobs;
  for (size_t i = 0; i < blocks.size(); ++i)
    jobs.push_back(std::async(std::launch::async, plan, i));
  std::vector<std::unique_ptr<Plan>> plans;
  for (auto& job : jobs) plans.push_back(job.get());
  return plans;
}

std::unique_ptr<Plan> PlanFastest(const PlanRequest& request, const std::vector<int64_t>& blocks) {
  const Tuning tuning(request, ProblemKey(request, NvrtcVersion()));
  if (const uint64_t known = tuning.Remembered().value_or(-1); known < blocks.size()) {
    return std::make_unique<KernelPlan>(request, known, blocks[known]);
  }
  std::vector<std::unique_ptr<Plan>> plans = PlanAll(request, blocks);
  std::vector<int64_t> candidates;
  for (size_t i = 0; i < plans.size(); ++i) {
    if (plans[i]) candidates.push_back(i);
  }
  const auto enqueue = [&](int64_t tiling, const Launch& launch) {
    plans[tiling]->Run(launch);
    return true;
  };
  return std::move(plans[tuning.Race(candidates, enqueue).value_or(0)]);
}

}  // namespace

std::unique_ptr<Plan> PlanKernel(const PlanRequest& request) {
  constexpr int64_t kMostBlocks = (int64_t{1} << 31) - 1;
  const Json& parameters = request.parameters;
  AllowFields(parameters, {"name", "entry", "source", "blocks", "threads", "cluster", "cooperative",
                           "tilings"});
  auto blocks = Integers(parameters.value("tilings", Json::array()), 1, kMostBlocks);
  Require(blocks.size() < 16, "a kernel has few tilings");
  // Blocks that wait for one another would wait for ever on arbitrary data.
  Require(blocks.empty() || !parameters.value("cooperative", false),
          "a cooperative launch is not timed");
  blocks.insert(blocks.begin(), Integer(parameters.at("blocks"), 1, kMostBlocks));
  if (blocks.size() > 1) return PlanFastest(request, blocks);
  return std::make_unique<KernelPlan>(request, 0, blocks[0]);
}

}  // namespace jax_cudnn_ops
