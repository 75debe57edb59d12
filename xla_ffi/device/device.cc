#include "device/device.h"

#include <map>

namespace jax_cudnn_ops {
namespace {

CUcontext PrimaryContext(int ordinal) {
  CUdevice device;
  CUcontext context;
  JCO_DRIVER(cuInit, 0);
  JCO_DRIVER(cuDeviceGet, &device, ordinal);
  JCO_DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  return context;
}

Stream MakeStream(CUcontext context) {
  const ContextScope scope(context);
  CUstream stream;
  JCO_DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return Stream(stream);
}

}  // namespace

int ComputeCapability() {
  CUdevice device;
  int major, minor;
  JCO_DRIVER(cuCtxGetDevice, &device);
  JCO_DRIVER(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  JCO_DRIVER(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  return 10 * major + minor;
}

ContextScope::ContextScope(CUcontext context) { JCO_DRIVER(cuCtxPushCurrent, context); }

ContextScope::~ContextScope() {
  CUcontext popped;
  Warn(JCO_DRIVER_SYMBOL(cuCtxPopCurrent)(&popped), "cuCtxPopCurrent");
}

Handle::Lease Handle::Acquire() { return Lend(std::unique_lock(mutex_)); }

std::optional<Handle::Lease> Handle::TryAcquire() {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return std::nullopt;
  return Lend(std::move(lock));
}

Handle::Lease Handle::Lend(std::unique_lock<std::mutex> lock) {
  if (!handle_) {
    const ContextScope scope(context_);
    if (ComputeCapability() < 75) {
      throw Unavailable("cuDNN 9.19 and later need a GPU of compute capability 7.5 or more.");
    }
    stream_ = MakeStream(context_);
    cudnnHandle_t handle;
    JCO_CUDNN(cudnnCreate, &handle);
    handle_.reset(handle);
  }
  return Lease(std::move(lock), handle_.get());
}

void Handle::Deleter::operator()(cudnnHandle_t handle) const {
  Warn(JCO_CUDNN_SYMBOL(cudnnDestroy)(handle), "cudnnDestroy");
}

void StreamDeleter::operator()(CUstream stream) const {
  Warn(JCO_DRIVER_SYMBOL(cuStreamDestroy)(stream), "cuStreamDestroy");
}

Device::Device(int ordinal)
    : ordinal(ordinal),
      context(PrimaryContext(ordinal)),
      launching(context),
      trial_stream(MakeStream(context)) {}

Handle::Lease Device::LeaseForPlanning() {
  const std::lock_guard lock(planning_mutex_);
  for (Handle& handle : planning_) {
    if (std::optional<Handle::Lease> lease = handle.TryAcquire()) return std::move(*lease);
  }
  return planning_.emplace_back(context).Acquire();
}

Device& Device::Get(int ordinal) {
  // Never destroyed: at exit, CUDA may have shut down first.
  static auto& mutex = *new std::mutex;
  static auto& devices = *new std::map<int, std::unique_ptr<Device>>;
  const std::lock_guard lock(mutex);
  std::unique_ptr<Device>& device = devices[ordinal];
  if (!device) device.reset(new Device(ordinal));
  return *device;
}

}  // namespace jax_cudnn_ops
