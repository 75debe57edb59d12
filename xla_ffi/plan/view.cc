#include "plan/view.h"

#include <limits>

namespace jax_cudnn_ops {
namespace {

std::vector<int> Narrow(const std::vector<int64_t>& values) {
  for (int64_t value : values) {
    if (value > std::numeric_limits<int>::max()) {
      throw Unsupported("cuDNN's legacy routines take fewer than 2^31 elements");
    }
  }
  return {values.begin(), values.end()};
}

}  // namespace

ElementType ElementType::Parse(const Json& name) {
  const auto own = [](XLA_FFI_DataType xla, int64_t bytes) {
    return ElementType{xla, CUDNN_DATA_UINT8, bytes, false};
  };
  return Choose<ElementType>(
      name, {{"bfloat16", {XLA_FFI_DataType_BF16, CUDNN_DATA_BFLOAT16, 2}},
             {"float16", {XLA_FFI_DataType_F16, CUDNN_DATA_HALF, 2}},
             {"float32", {XLA_FFI_DataType_F32, CUDNN_DATA_FLOAT, 4}},
             {"float64", {XLA_FFI_DataType_F64, CUDNN_DATA_DOUBLE, 8}},
             {"float8_e4m3fn", {XLA_FFI_DataType_F8E4M3FN, CUDNN_DATA_FP8_E4M3, 1}},
             {"int8", {XLA_FFI_DataType_S8, CUDNN_DATA_INT8, 1}},
             {"int32", {XLA_FFI_DataType_S32, CUDNN_DATA_INT32, 4}},
             {"uint8", {XLA_FFI_DataType_U8, CUDNN_DATA_UINT8, 1}},
             {"bool", own(XLA_FFI_DataType_PRED, 1)},
             {"complex64", own(XLA_FFI_DataType_C64, 8)},
             {"complex128", own(XLA_FFI_DataType_C128, 16)},
             {"int16", own(XLA_FFI_DataType_S16, 2)},
             {"int64", own(XLA_FFI_DataType_S64, 8)},
             {"uint16", own(XLA_FFI_DataType_U16, 2)},
             {"uint32", own(XLA_FFI_DataType_U32, 4)},
             {"uint64", own(XLA_FFI_DataType_U64, 8)}});
}

View::View(const Json& description)
    : type(ElementType::Parse(description.at("dtype"))),
      dims(Integers(description.at("dims"), 1, kMaxElements)),
      strides(Integers(description.at("strides"), 0, kMaxElements)),
      alignment(Integer(description.at("alignment"), 1, 16)) {
  AllowFields(description, {"dtype", "dims", "strides", "alignment"});
  Require(!dims.empty() && dims.size() <= CUDNN_DIM_MAX, "a tensor has 1 to 8 axes");
  Require(dims.size() == strides.size(), "a tensor has one stride for each axis");
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    Require(strides[axis] <= kMaxElements / dims[axis], "a tensor is too large");
  }
}

View::View(ElementType type, std::vector<int64_t> sizes)
    : type(type), dims(std::move(sizes)), strides(dims.size(), 1), alignment(type.bytes) {
  for (size_t axis = dims.size() - 1; axis > 0; --axis)
    strides[axis - 1] = strides[axis] * dims[axis];
}

void View::RequireVector(cudnnDataType_t dtype, int64_t elements) const {
  Require(type.cudnn == dtype && dims == std::vector{elements} && strides[0] == 1,
          "a tensor has another dtype or size than the routine takes");
}

void View::RequireLike(const View& other) const {
  Require(type.cudnn == other.type.cudnn && dims == other.dims && strides == other.strides,
          "a tensor has another dtype or layout than the routine takes");
}

int64_t View::Span() const {
  int64_t span = 1;
  for (size_t axis = 0; axis < dims.size(); ++axis) span += (dims[axis] - 1) * strides[axis];
  return span;
}

TensorDescriptor View::Descriptor() const {
  TensorDescriptor descriptor = MakeTensorDescriptor();
  JCO_CUDNN(cudnnSetTensorNdDescriptor, descriptor.get(), type.cudnn, static_cast<int>(dims.size()),
            Narrow(dims).data(), Narrow(strides).data());
  return descriptor;
}

Views ParseViews(const Json& descriptions) {
  Views views;
  for (const Json& description : List(descriptions)) views.emplace_back(description);
  return views;
}

}  // namespace jax_cudnn_ops
