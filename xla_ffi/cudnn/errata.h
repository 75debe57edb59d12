// Engines that cuDNN offers on some GPUs, and that PyTorch blocks there for their faults.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_cudnn_ops {

// `capability` is 90 for an H100, and `version` is 91900 for cuDNN 9.19.0.
inline bool IsFaultyConvolutionEngine(int64_t engine, int capability, size_t version) {
  if (capability == 120) return engine == 58 || engine == 63;
  return capability == 86 && version == 92301 && engine == 5;
}

}  // namespace jax_cudnn_ops
