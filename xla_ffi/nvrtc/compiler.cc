#include "nvrtc/compiler.h"

#include <atomic>

#include "device/device.h"
#include "plan/disk_cache.h"
#include "plan/weak_cache.h"

namespace jax_cudnn_ops {
namespace {

constexpr char kOption[] = "--device-as-default-execution-space";

std::atomic<int64_t> compiled = 0;

struct SourceDeleter {
  void operator()(nvrtcProgram source) const {
    Warn(JCO_NVRTC_SYMBOL(nvrtcDestroyProgram)(&source), "nvrtcDestroyProgram");
  }
};

std::string Compile(const std::string& name, const std::string& source, const std::string& target) {
  nvrtcProgram program;
  JCO_NVRTC(nvrtcCreateProgram, &program, source.c_str(), name.c_str(), 0, nullptr, nullptr);
  const std::unique_ptr<std::remove_pointer_t<nvrtcProgram>, SourceDeleter> owner(program);
  const std::string architecture = "--gpu-architecture=" + target;
  const char* const options[] = {architecture.c_str(), kOption};
  const nvrtcResult status =
      JCO_NVRTC_SYMBOL(nvrtcCompileProgram)(program, std::size(options), options);
  size_t size;
  if (status == NVRTC_ERROR_INVALID_OPTION) {
    throw Unavailable("this NVRTC does not compile for " + target +
                      ". Install the CUDA version of JAX that suits the GPU.");
  }
  if (status != NVRTC_SUCCESS) {
    JCO_NVRTC(nvrtcGetProgramLogSize, program, &size);
    std::string log(size, '\0');
    JCO_NVRTC(nvrtcGetProgramLog, program, log.data());
    const std::string message = std::string("NVRTC did not compile the kernel: ") + log.c_str();
    // Any other failure is a fault in the source, which a fallback would hide.
    if (log.find("uses too much shared data") != std::string::npos) throw Unsupported(message);
    throw std::runtime_error(message);
  }
  JCO_NVRTC(nvrtcGetCUBINSize, program, &size);
  std::string cubin(size, '\0');
  JCO_NVRTC(nvrtcGetCUBIN, program, cubin.data());
  ++compiled;
  return cubin;
}

}  // namespace

int NvrtcVersion() {
  int major, minor;
  JCO_NVRTC(nvrtcVersion, &major, &minor);
  return 1000 * major + 10 * minor;
}

std::shared_ptr<const std::string> CompileKernel(const std::string& name,
                                                 const std::string& source) {
  // Never destroyed: XLA's threads may outlive static objects.
  static auto& cubins = *new WeakCache<std::string, std::string>;
  const std::string target = "sm_" + std::to_string(ComputeCapability());
  const std::string key =
      "cubin " + std::to_string(NvrtcVersion()) + " " + target + " " + kOption + "\n" + source;
  return cubins.Get(key, [&] {
    std::optional<std::string> cubin = disk_cache::Read(key);
    if (!cubin) disk_cache::Write(key, cubin.emplace(Compile(name, source, target)));
    return std::make_shared<const std::string>(std::move(*cubin));
  });
}

int64_t KernelsCompiled() { return compiled; }

}  // namespace jax_cudnn_ops
