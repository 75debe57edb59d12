// Compiles CUDA source with the NVRTC that JAX ships.
#pragma once

#include <memory>
#include <string>

namespace jax_cudnn_ops {

// A cubin for the current context's GPU. While one is held, GPUs of its kind share it. Throws
// `Unsupported` if the kernel needs more shared memory than a block has.
std::shared_ptr<const std::string> CompileKernel(const std::string& name,
                                                 const std::string& source);

int64_t KernelsCompiled();

}  // namespace jax_cudnn_ops
