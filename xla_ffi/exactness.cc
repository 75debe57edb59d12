#include "exactness.h"

#include <cstring>

namespace jax_cudnn_ops {
namespace {

// Ordered on a stream, since a plain cuMemFree waits for the whole device.
class Memory {
 public:
  Memory(size_t bytes, CUstream stream) : stream_(stream) {
    if (JCO_DRIVER_SYMBOL(cuMemAllocAsync)(&address_, bytes, stream) != CUDA_SUCCESS) {
      throw Unsupported("there is no free GPU memory in which to check the plan for TF32");
    }
  }
  ~Memory() {
    Warn(JCO_DRIVER_SYMBOL(cuMemFreeAsync)(address_, stream_), "cuMemFreeAsync");
    Warn(JCO_DRIVER_SYMBOL(cuStreamSynchronize)(stream_), "cuStreamSynchronize");
  }
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  CUdeviceptr address() const { return address_; }
  void* data() const { return reinterpret_cast<void*>(address_); }

 private:
  CUdeviceptr address_;
  CUstream stream_;
};

}  // namespace

void RequireExactProducts(const Plan& plan, const PlanRequest& request) {
  int64_t elements = 0;
  for (const View& view : request.tensors) {
    Require(view.type.cudnn == CUDNN_DATA_FLOAT, "an exact product is in float32");
    elements = std::max(elements, view.Span());
  }
  const CUstream stream = request.stream;
  const Memory inputs(elements * sizeof(float), stream);
  const Memory result(request.tensors.back().Span() * sizeof(float), stream);
  const Memory workspace(request.workspace_bytes + 1, stream);
  Launch launch{request.handle, stream, std::vector<void*>(request.tensors.size(), inputs.data()),
                workspace.data(), request.workspace_bytes};
  launch.tensors.back() = result.data();
  JCO_CUDNN(cudnnSetStream, request.handle, stream);

  const auto first_result = [&](float input) {
    uint32_t bits;
    std::memcpy(&bits, &input, sizeof(bits));
    JCO_DRIVER(cuMemsetD32Async, inputs.address(), bits, elements, stream);
    plan.Run(launch);
    float value;
    JCO_DRIVER(cuMemcpyDtoHAsync, &value, result.address(), sizeof(value), stream);
    JCO_DRIVER(cuStreamSynchronize, stream);
    return value;
  };
  // TF32 cannot tell these inputs apart.
  if (first_result(1) == first_result(1 + 0x1p-12f)) throw Unsupported("the plan uses TF32");
}

}  // namespace jax_cudnn_ops
