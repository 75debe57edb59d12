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

// Hopper's tensor memory accelerator steps by 8 pixels at most, but engines that cuDNN compiles for
// it at run time accept any stride. Their numbers vary with the graph, so all such are ruled out.
inline bool IsTooStridedToCompile(int64_t stride, int capability) {
  return capability >= 90 && stride > 8;
}

}  // namespace jax_cudnn_ops
