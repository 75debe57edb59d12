// What the routines outside the graph API share.
#pragma once

#include "plan/plan.h"

namespace jax_cudnn_ops {

// The tensor descriptors, and the host scalars that blend a result into its destination.
class LegacyPlan : public Plan {
 protected:
  LegacyPlan(const Views& views, size_t count) {
    Require(views.size() == count, "the routine takes another number of tensors");
    is_double_ = views.back().type.cudnn == CUDNN_DATA_DOUBLE;
    for (const View& view : views) tensors_.push_back(view.Descriptor());
  }

  cudnnTensorDescriptor_t Tensor(size_t index) const { return tensors_[index].get(); }
  cudnnDataType_t ComputeType() const { return is_double_ ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT; }
  const void* Zero() const { return Scalar(0); }
  const void* One() const { return Scalar(1); }

 private:
  const void* Scalar(int value) const {
    static constexpr double kDoubles[] = {0, 1};
    static constexpr float kFloats[] = {0, 1};
    return is_double_ ? static_cast<const void*>(&kDoubles[value]) : &kFloats[value];
  }

  bool is_double_;
  std::vector<TensorDescriptor> tensors_;
};

}  // namespace jax_cudnn_ops
