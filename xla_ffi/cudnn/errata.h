// Engines that cuDNN offers on some GPUs, and that give wrong results there.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_cudnn_ops {

// PyTorch blocks these. `capability` is 90 for an H100, and `version` is 91900 for cuDNN 9.19.0.
inline bool IsFaultyConvolutionEngine(int64_t engine, int capability, size_t version) {
  if (capability == 120) return engine == 58 || engine == 63;
  return capability == 86 && version == 92301 && engine == 5;
}

// For an engine that is compiled at run time. Hopper's tensor memory accelerator steps by 8 pixels
// at most, but the engines that use it accept any stride. Number 7 fuses without it.
inline bool IsFaultyAtStride(int64_t engine, int capability, int64_t stride) {
  return capability >= 90 && stride > 8 && engine != 7;
}

}  // namespace jax_cudnn_ops
