// A CUDA kernel of our own, compiled from source by the NVRTC that JAX ships.
#include "plan.h"

namespace jax_cudnn_ops {
namespace {

struct SourceDeleter {
  void operator()(nvrtcProgram source) const {
    Warn(JCO_NVRTC_SYMBOL(nvrtcDestroyProgram)(&source), "nvrtcDestroyProgram");
  }
};

struct ModuleDeleter {
  void operator()(CUmodule module) const {
    Warn(JCO_DRIVER_SYMBOL(cuModuleUnload)(module), "cuModuleUnload");
  }
};

std::string Architecture() {
  CUdevice device;
  int major, minor;
  JCO_DRIVER(cuCtxGetDevice, &device);
  JCO_DRIVER(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  JCO_DRIVER(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  return "sm_" + std::to_string(10 * major + minor);
}

std::string Compile(const std::string& text) {
  nvrtcProgram program;
  JCO_NVRTC(nvrtcCreateProgram, &program, text.c_str(), "kernel.cu", 0, nullptr, nullptr);
  const std::unique_ptr<std::remove_pointer_t<nvrtcProgram>, SourceDeleter> owner(program);
  const std::string target = "--gpu-architecture=" + Architecture();
  const char* const options[] = {target.c_str()};
  size_t size;
  if (JCO_NVRTC_SYMBOL(nvrtcCompileProgram)(program, 1, options) != NVRTC_SUCCESS) {
    JCO_NVRTC(nvrtcGetProgramLogSize, program, &size);
    std::string log(size, '\0');
    JCO_NVRTC(nvrtcGetProgramLog, program, log.data());
    throw Unsupported(std::string("NVRTC did not compile the kernel: ") + log.c_str());
  }
  JCO_NVRTC(nvrtcGetCUBINSize, program, &size);
  std::string binary(size, '\0');
  JCO_NVRTC(nvrtcGetCUBIN, program, binary.data());
  return binary;
}

// The source defines `kernel`, whose arguments are the tensors and then the workspace.
class KernelPlan : public Plan {
 public:
  explicit KernelPlan(const PlanRequest& request)
      : blocks_(Integer(request.parameters.at("blocks"), 1, (int64_t{1} << 31) - 1)),
        threads_(Integer(request.parameters.at("threads"), 1, 1024)) {
    AllowFields(request.parameters, {"source", "blocks", "threads"});
    CUmodule module;
    binary_ = Compile(request.parameters.at("source").get<std::string>());
    JCO_DRIVER(cuModuleLoadData, &module, binary_.data());
    module_.reset(module);
    JCO_DRIVER(cuModuleGetFunction, &function_, module, "kernel");
  }

  void Run(const Launch& launch) const override {
    std::vector<void*> pointers = launch.tensors, arguments;
    pointers.push_back(launch.workspace);
    for (void*& pointer : pointers) arguments.push_back(&pointer);
    JCO_DRIVER(cuLaunchKernel, function_, blocks_, 1, 1, threads_, 1, 1, 0, launch.stream,
               arguments.data(), nullptr);
  }

 private:
  unsigned blocks_, threads_;
  std::string binary_;  // Outlives the module, since debugging tools may read it late.
  std::unique_ptr<std::remove_pointer_t<CUmodule>, ModuleDeleter> module_;
  CUfunction function_;
};

}  // namespace

std::unique_ptr<Plan> PlanKernel(const PlanRequest& request) {
  return std::make_unique<KernelPlan>(request);
}

}  // namespace jax_cudnn_ops
