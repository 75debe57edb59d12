// cuDNN, NVRTC and the CUDA driver, found at run time, and checked calls into them.
#pragma once

#include <cuda.h>
#include <cudnn.h>
#include <nvrtc.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace jax_cudnn_ops {

// There is no way to run a valid request on this GPU. A failed call is a plain `runtime_error`.
class Unsupported : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A whole library is missing, too old, or not for this GPU.
class Unavailable : public Unsupported {
  using Unsupported::Unsupported;
};

// Those that JAX loaded. cuDNN and NVRTC throw `Unavailable`, naming the remedy.
void* CudnnLibrary();
void* DriverLibrary();
void* NvrtcLibrary();
void* FindSymbol(void* library, const char* name);
std::string CudnnPath();

void Check(cudnnStatus_t status, const char* call);
void Check(CUresult status, const char* call);
void Check(nvrtcResult status, const char* call);

// For destructors, which cannot throw.
void Warn(cudnnStatus_t status, const char* call) noexcept;
void Warn(CUresult status, const char* call) noexcept;
void Warn(nvrtcResult status, const char* call) noexcept;

// Two steps, because cuda.h renames functions to their versioned symbols with macros.
#define JCO_STRING(text) #text
#define JCO_SYMBOL(library, name)                                                   \
  ([] {                                                                             \
    static const auto function =                                                    \
        reinterpret_cast<decltype(&name)>(FindSymbol(library(), JCO_STRING(name))); \
    return function;                                                                \
  }())
#define JCO_CUDNN_SYMBOL(name) JCO_SYMBOL(CudnnLibrary, name)
#define JCO_DRIVER_SYMBOL(name) JCO_SYMBOL(DriverLibrary, name)
#define JCO_NVRTC_SYMBOL(name) JCO_SYMBOL(NvrtcLibrary, name)
#define JCO_CUDNN(name, ...) Check(JCO_CUDNN_SYMBOL(name)(__VA_ARGS__), #name)
#define JCO_DRIVER(name, ...) Check(JCO_DRIVER_SYMBOL(name)(__VA_ARGS__), #name)
#define JCO_NVRTC(name, ...) Check(JCO_NVRTC_SYMBOL(name)(__VA_ARGS__), #name)

// Defines the owning type `Kind##Descriptor` and its factory `Make##Kind##Descriptor`.
#define JCO_DEFINE_DESCRIPTOR(Kind)                                                     \
  struct Kind##Deleter {                                                                \
    void operator()(cudnn##Kind##Descriptor_t descriptor) const {                       \
      Warn(JCO_CUDNN_SYMBOL(cudnnDestroy##Kind##Descriptor)(descriptor),                \
           "cudnnDestroy" #Kind "Descriptor");                                          \
    }                                                                                   \
  };                                                                                    \
  using Kind##Descriptor =                                                              \
      std::unique_ptr<std::remove_pointer_t<cudnn##Kind##Descriptor_t>, Kind##Deleter>; \
  inline Kind##Descriptor Make##Kind##Descriptor() {                                    \
    cudnn##Kind##Descriptor_t descriptor;                                               \
    JCO_CUDNN(cudnnCreate##Kind##Descriptor, &descriptor);                              \
    return Kind##Descriptor(descriptor);                                                \
  }

}  // namespace jax_cudnn_ops
