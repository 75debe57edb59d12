#include "plan/sample.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace jax_cudnn_ops {
namespace {

// Their number is prime, so that they do not all fall on one pixel of a batch's images.
constexpr int64_t kRuns = 251, kRunLength = 32;

// An infinity or a NaN becomes a number at the top of the type's range.
double DecodeFloat(uint64_t bits, int exponent_bits, int fraction_bits) {
  const uint64_t one = uint64_t{1} << fraction_bits, fraction = bits & (one - 1);
  const int exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double size =
      std::ldexp(fraction + (exponent ? one : 0), std::max(exponent, 1) - bias - fraction_bits);
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

double Decode(const char* element, ElementType type) {
  uint64_t bits = 0;
  std::memcpy(&bits, element, type.bytes);
  switch (type.cudnn) {
    case CUDNN_DATA_FP8_E4M3:
      return DecodeFloat(bits, 4, 3);
    case CUDNN_DATA_HALF:
      return DecodeFloat(bits, 5, 10);
    case CUDNN_DATA_BFLOAT16:
      return DecodeFloat(bits, 8, 7);
    case CUDNN_DATA_FLOAT:
      return DecodeFloat(bits, 8, 23);
    case CUDNN_DATA_DOUBLE:
      return DecodeFloat(bits, 11, 52);
    case CUDNN_DATA_INT8:
      return static_cast<int8_t>(bits);
    default:
      return static_cast<int32_t>(bits);
  }
}

}  // namespace

Sample::Sample(const View& view, const void* data, CUstream stream) {
  const int64_t runs = std::min(kRuns, view.Span()), step = view.Span() / runs;
  CUDA_MEMCPY2D copy = {};
  copy.Height = runs;
  copy.WidthInBytes = std::min(kRunLength, step) * view.type.bytes;
  copy.srcMemoryType = CU_MEMORYTYPE_DEVICE;
  copy.srcDevice = reinterpret_cast<CUdeviceptr>(data);
  copy.srcPitch = step * view.type.bytes;
  std::vector<char> bytes(copy.Height * copy.WidthInBytes);
  copy.dstMemoryType = CU_MEMORYTYPE_HOST;
  copy.dstHost = bytes.data();
  copy.dstPitch = copy.WidthInBytes;
  JCO_DRIVER(cuMemcpy2DAsync, &copy, stream);
  JCO_DRIVER(cuStreamSynchronize, stream);
  for (size_t at = 0; at < bytes.size(); at += view.type.bytes) {
    values_.push_back(Decode(&bytes[at], view.type));
  }
}

double Sample::Error(const Sample& expected) const {
  double distance = 0, size = 0;
  for (size_t i = 0; i < values_.size(); ++i) {
    distance += std::pow(values_[i] - expected.values_[i], 2);
    size += std::pow(expected.values_[i], 2);
  }
  return distance ? std::sqrt(distance / size) : 0;
}

}  // namespace jax_cudnn_ops
