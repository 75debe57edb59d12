#include "nvrtc/compiler.h"

#include <atomic>
#include <map>

#include "device/device.h"

namespace jax_cudnn_ops {
namespace {

std::atomic<int64_t> compiled = 0;

struct SourceDeleter {
  void operator()(nvrtcProgram source) const {
    Warn(JCO_NVRTC_SYMBOL(nvrtcDestroyProgram)(&source), "nvrtcDestroyProgram");
  }
};

std::string Compile(const std::string& name, const std::string& source, int capability) {
  nvrtcProgram program;
  JCO_NVRTC(nvrtcCreateProgram, &program, source.c_str(), name.c_str(), 0, nullptr, nullptr);
  const std::unique_ptr<std::remove_pointer_t<nvrtcProgram>, SourceDeleter> owner(program);
  const std::string target = "--gpu-architecture=sm_" + std::to_string(capability);
  const char* const options[] = {target.c_str(), "--device-as-default-execution-space"};
  const nvrtcResult status =
      JCO_NVRTC_SYMBOL(nvrtcCompileProgram)(program, std::size(options), options);
  size_t size;
  if (status == NVRTC_ERROR_INVALID_OPTION) {
    throw Unavailable("this NVRTC does not compile for sm_" + std::to_string(capability) +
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

struct Entry {
  std::mutex mutex;
  std::string cubin;
};

std::shared_ptr<Entry> FindEntry(int capability, const std::string& source) {
  // Never destroyed: XLA's threads may outlive static objects.
  static auto& mutex = *new std::mutex;
  static auto& entries = *new std::map<std::pair<int, std::string>, std::weak_ptr<Entry>>;
  const std::lock_guard lock(mutex);
  for (auto entry = entries.begin(); entry != entries.end();) {
    entry = entry->second.expired() ? entries.erase(entry) : std::next(entry);
  }
  std::weak_ptr<Entry>& known = entries[{capability, source}];
  std::shared_ptr<Entry> entry = known.lock();
  if (!entry) known = entry = std::make_shared<Entry>();
  return entry;
}

}  // namespace

std::shared_ptr<const std::string> CompileKernel(const std::string& name,
                                                 const std::string& source) {
  const int capability = ComputeCapability();
  const std::shared_ptr<Entry> entry = FindEntry(capability, source);
  const std::lock_guard lock(entry->mutex);
  if (entry->cubin.empty()) entry->cubin = Compile(name, source, capability);
  return {entry, &entry->cubin};
}

int64_t KernelsCompiled() { return compiled; }

}  // namespace jax_cudnn_ops
