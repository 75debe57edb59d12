// Numbers from all over a tensor on the GPU, by which the results of two plans are compared.
#pragma once

#include "plan/view.h"

namespace jax_cudnn_ops {

class Sample {
 public:
  // Waits for the stream. The tensor has no gaps.
  Sample(const View& view, const void* data, CUstream stream);

  // The norm of the difference, over that of `expected`.
  double Error(const Sample& expected) const;

 private:
  std::vector<double> values_;
};

}  // namespace jax_cudnn_ops
