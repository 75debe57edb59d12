// A strided tensor inside one of a call's buffers.
#pragma once

#include <cstdint>
#include <vector>

#include "device/libraries.h"
#include "plan/json.h"
#include "xla/ffi/api/c_api.h"

namespace jax_cudnn_ops {

// Far beyond any GPU's memory, and small enough that sums of sizes cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 48;

struct ElementType {
  static ElementType Parse(const Json& name);

  XLA_FFI_DataType xla;
  cudnnDataType_t cudnn;
  int64_t bytes;
  bool is_for_cudnn = true;  // Otherwise only our own kernels take it.
};

JCO_DEFINE_DESCRIPTOR(Tensor)

struct View {
  explicit View(const Json& description);
  // Packed.
  View(ElementType type, std::vector<int64_t> sizes);

  // The number of elements from the first to the last, gaps included.
  int64_t Span() const;
  // Throws unless this is one axis of so many adjacent elements.
  void RequireVector(cudnnDataType_t dtype, int64_t elements) const;
  // Throws unless the dtypes, sizes and strides are equal.
  void RequireLike(const View& other) const;
  // For the legacy routines, which index with `int`.
  TensorDescriptor Descriptor() const;

  ElementType type;
  std::vector<int64_t> dims;
  std::vector<int64_t> strides;
  int64_t alignment;
};

using Views = std::vector<View>;

Views ParseViews(const Json& descriptions);

}  // namespace jax_cudnn_ops
