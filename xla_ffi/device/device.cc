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

Handle::Lease Handle::Acquire() {
  std::unique_lock lock(mutex_);
  if (!handle_) Create();
  return Lease(std::move(lock), handle_.get());
}

void Handle::Create() {
  const ContextScope scope(context_);
  if (ComputeCapability() < 75) {
    throw Unavailable("cuDNN 9.19 and later need a GPU of compute capability 7.5 or more.");
  }
  CUstream stream;
  JCO_DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  stream_.reset(stream);
  cudnnHandle_t handle;
  JCO_CUDNN(cudnnCreate, &handle);
  handle_.reset(handle);
}

void Handle::Deleter::operator()(cudnnHandle_t handle) const {
  Warn(JCO_CUDNN_SYMBOL(cudnnDestroy)(handle), "cudnnDestroy");
}

void Handle::Deleter::operator()(CUstream stream) const {
  Warn(JCO_DRIVER_SYMBOL(cuStreamDestroy)(stream), "cuStreamDestroy");
}

Device::Device(int ordinal)
    : ordinal(ordinal), context(PrimaryContext(ordinal)), planning(context), launching(context) {}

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
