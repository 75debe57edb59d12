// Compiles CUDA source with the NVRTC that JAX ships.
#pragma once

#include <memory>
#include <string>

namespace jax_cudnn_ops {

// 13000 for NVRTC 13.0.
int NvrtcVersion();

// A cubin for the current context's GPU, from memory or the disk cache if it is there. Throws
// `Unsupported` if the kernel needs more shared memory than a block has.
std::shared_ptr<const std::string> CompileKernel(const std::string& name,
                                                 const std::string& source);

int64_t KernelsCompiled();

}  // namespace jax_cudnn_ops
