#include "plan/trial.h"

#include <algorithm>
#include <cstring>
#include <random>

namespace jax_cudnn_ops {
namespace {

struct EventDeleter {
  void operator()(CUevent event) const {
    Warn(JCO_DRIVER_SYMBOL(cuEventDestroy)(event), "cuEventDestroy");
  }
};
using Event = std::unique_ptr<std::remove_pointer_t<CUevent>, EventDeleter>;

Event Record(CUstream stream) {
  CUevent event;
  JCO_DRIVER(cuEventCreate, &event, CU_EVENT_DEFAULT);
  Event owner(event);
  JCO_DRIVER(cuEventRecord, event, stream);
  return owner;
}

}  // namespace

Trial::Memory::Memory(size_t bytes, CUstream stream) : words_(bytes / 4 + 1), stream_(stream) {
  const CUresult status = JCO_DRIVER_SYMBOL(cuMemAllocAsync)(&address_, 4 * words_, stream);
  if (status == CUDA_ERROR_OUT_OF_MEMORY || status == CUDA_ERROR_NOT_SUPPORTED) {
    throw Unsupported("there is no free GPU memory in which to try the plan");
  }
  Check(status, "cuMemAllocAsync");
}

Trial::Memory::~Memory() {
  Warn(JCO_DRIVER_SYMBOL(cuMemFreeAsync)(address_, stream_), "cuMemFreeAsync");
  Warn(JCO_DRIVER_SYMBOL(cuStreamSynchronize)(stream_), "cuStreamSynchronize");
}

void Trial::Memory::Fill(uint32_t bits) const {
  JCO_DRIVER(cuMemsetD32Async, address_, bits, words_, stream_);
}

void Trial::Memory::Repeat(const std::vector<uint32_t>& pattern) const {
  size_t done = std::min(pattern.size(), words_);
  JCO_DRIVER(cuMemcpyHtoDAsync, address_, pattern.data(), 4 * done, stream_);
  for (; done < words_; done *= 2) {
    const size_t words = std::min(done, words_ - done);
    JCO_DRIVER(cuMemcpyDtoDAsync, address_ + 4 * done, address_, 4 * words, stream_);
  }
  JCO_DRIVER(cuStreamSynchronize, stream_);
}

Trial::Trial(const PlanRequest& request)
    : turn_(request.device.trial_mutex),
      result_(request.tensors.back()),
      workspace_(request.workspace_bytes, request.device.trial_stream.get()),
      launch_{request.handle,
              request.device.trial_stream.get(),
              {},
              workspace_.data(),
              request.workspace_bytes} {
  for (const View& view : request.tensors) {
    const Memory& memory = tensors_.emplace_back(view.Span() * view.type.bytes, launch_.stream);
    launch_.tensors.push_back(memory.data());
  }
  if (request.handle) JCO_CUDNN(cudnnSetStream, request.handle, launch_.stream);
}

void Trial::Fill(uint32_t bits) const {
  for (const Memory& tensor : tensors_) tensor.Fill(bits);
}

void Trial::FillWithNoise() const {
  std::mt19937 random;
  std::vector<uint32_t> pattern(32749);  // A prime, which divides no stride.
  for (const Memory& tensor : tensors_) {
    for (uint32_t& word : pattern) word = 0x3c3c3c3c | (random() & 0x83838383);
    tensor.Repeat(pattern);
  }
}

std::optional<Sample> Trial::Result(const std::function<bool()>& enqueue) const {
  tensors_.back().Fill(0x7f7f7f7f);  // Huge in every type, to show what a plan leaves unwritten.
  if (!enqueue()) return std::nullopt;
  return Sample(result_, tensors_.back().data(), launch_.stream);
}

float Trial::Milliseconds(int calls, const std::function<void()>& enqueue) const {
  const Event start = Record(launch_.stream);
  for (int call = 0; call < calls; ++call) enqueue();
  const Event end = Record(launch_.stream);
  JCO_DRIVER(cuEventSynchronize, end.get());
  float total;
  JCO_DRIVER(cuEventElapsedTime, &total, start.get(), end.get());
  return total / calls;
}

void RequireExactProducts(const Plan& plan, const PlanRequest& request) {
  for (const View& view : request.tensors) {
    Require(view.type.cudnn == CUDNN_DATA_FLOAT, "an exact product is in float32");
  }
  const Trial trial(request);
  const auto first_result = [&](float input) {
    uint32_t bits;
    std::memcpy(&bits, &input, sizeof(bits));
    trial.Fill(bits);
    plan.Run(trial.launch());
    float value;
    const auto result = reinterpret_cast<CUdeviceptr>(trial.launch().tensors.back());
    JCO_DRIVER(cuMemcpyDtoHAsync, &value, result, sizeof(value), trial.launch().stream);
    JCO_DRIVER(cuStreamSynchronize, trial.launch().stream);
    return value;
  };
  // TF32 cannot tell these inputs apart.
  if (first_result(1) == first_result(1 + 0x1p-12f)) throw Unsupported("the plan uses TF32");
}

}  // namespace jax_cudnn_ops
