#include "device/libraries.h"

#include <dlfcn.h>

#include <cstdio>
#include <vector>

namespace jax_cudnn_ops {
namespace {

// The oldest cuDNN whose results have been checked; it accepts some graphs that it gets wrong.
constexpr size_t kOldestCudnn = 91900;

constexpr char kRemedy[] =
    "Run: pip install --upgrade 'nvidia-cudnn-cu13>=9.19' (nvidia-cudnn-cu12 for CUDA 12).";

void* Open(const char* name) {
  void* loaded = dlopen(name, RTLD_NOW | RTLD_NOLOAD);
  return loaded ? loaded : dlopen(name, RTLD_NOW);
}

std::string PathOf(void* symbol) {
  Dl_info info;
  return dladdr(symbol, &info) ? info.dli_fname : "";
}

void* OpenCudnn() {
  void* library = Open("libcudnn.so.9");
  if (!library) {
    throw Unavailable(std::string("cuDNN 9 was not found (") + dlerror() + "). " + kRemedy);
  }
  const size_t version =
      reinterpret_cast<decltype(&cudnnGetVersion)>(FindSymbol(library, "cudnnGetVersion"))();
  if (version < kOldestCudnn) {
    throw Unavailable("cuDNN " + std::to_string(version / 10000) + "." +
                      std::to_string(version / 100 % 100) +
                      " is too old: 9.19 or later is needed. " + kRemedy);
  }
  return library;
}

void* OpenDriver() {
  void* library = Open("libcuda.so.1");
  if (!library) {
    throw std::runtime_error(std::string("The NVIDIA driver was not found (") + dlerror() + ").");
  }
  return library;
}

// The major versions of CUDA whose NVRTC will do. cuDNN needs that of its own.
std::vector<std::string> CudaVersions() {
  try {
    return {std::to_string(JCO_CUDNN_SYMBOL(cudnnGetCudartVersion)() / 1000)};
  } catch (const Unavailable&) {
    int driver;
    JCO_DRIVER(cuDriverGetVersion, &driver);
    return driver >= 13000 ? std::vector<std::string>{"13", "12"} : std::vector<std::string>{"12"};
  }
}

void* OpenNvrtc() {
  const std::vector<std::string> versions = CudaVersions();
  void* library = nullptr;
  for (const std::string& cuda : versions) {
    if (!library) library = Open(("libnvrtc.so." + cuda).c_str());
  }
  if (!library) {
    throw Unavailable(std::string("NVRTC was not found (") + dlerror() +
                      "). Run: pip install --upgrade 'jax[cuda" + versions[0] + "]'.");
  }
  // NVRTC 13.0 does not look for its second library in its own folder. If that is not there
  // either, compiling says so.
  void* version = FindSymbol(library, "nvrtcVersion");
  int major, minor;
  if (reinterpret_cast<decltype(&nvrtcVersion)>(version)(&major, &minor) == NVRTC_SUCCESS) {
    const std::string path = PathOf(version);
    const std::string name =
        "libnvrtc-builtins.so." + std::to_string(major) + "." + std::to_string(minor);
    Open((path.substr(0, path.rfind('/') + 1) + name).c_str());
  }
  return library;
}

template <typename Status>
void WarnOfFailure(Status status, const char* call) noexcept {
  try {
    Check(status, call);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "jax_cudnn_ops: %s\n", error.what());
  }
}

}  // namespace

void* CudnnLibrary() {
  static void* const library = OpenCudnn();
  return library;
}

void* DriverLibrary() {
  static void* const library = OpenDriver();
  return library;
}

void* NvrtcLibrary() {
  static void* const library = OpenNvrtc();
  return library;
}

void* FindSymbol(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(dlerror());
  return symbol;
}

std::string CudnnPath() { return PathOf(FindSymbol(CudnnLibrary(), "cudnnGetVersion")); }

void Check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[1024] = {};
  JCO_CUDNN_SYMBOL(cudnnGetLastErrorString)(detail, sizeof(detail));
  const std::string message = std::string(call) + " failed with " +
                              JCO_CUDNN_SYMBOL(cudnnGetErrorString)(status) + ": " + detail;
  if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) throw Unsupported(message);
  throw std::runtime_error(message);
}

void Check(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  if (JCO_DRIVER_SYMBOL(cuGetErrorString)(status, &text) != CUDA_SUCCESS) text = "unknown error";
  throw std::runtime_error(std::string(call) + " failed: " + text);
}

void Check(nvrtcResult status, const char* call) {
  if (status == NVRTC_SUCCESS) return;
  throw std::runtime_error(std::string(call) +
                           " failed: " + JCO_NVRTC_SYMBOL(nvrtcGetErrorString)(status));
}

void Warn(nvrtcResult status, const char* call) noexcept { WarnOfFailure(status, call); }

void Warn(cudnnStatus_t status, const char* call) noexcept { WarnOfFailure(status, call); }

void Warn(CUresult status, const char* call) noexcept {
  if (status != CUDA_ERROR_DEINITIALIZED) WarnOfFailure(status, call);
}

}  // namespace jax_cudnn_ops
