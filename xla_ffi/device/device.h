// The cuDNN handles of each GPU.
#pragma once

#include <mutex>

#include "device/libraries.h"

namespace jax_cudnn_ops {

// Of the current context's GPU: 90 for an H100.
int ComputeCapability();

// Makes a CUDA context current on this thread for one scope.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
};

// A cuDNN handle that one thread at a time may use.
class Handle {
 public:
  class Lease {
   public:
    cudnnHandle_t get() const { return handle_; }

   private:
    friend class Handle;
    Lease(std::unique_lock<std::mutex> lock, cudnnHandle_t handle)
        : lock_(std::move(lock)), handle_(handle) {}

    std::unique_lock<std::mutex> lock_;
    cudnnHandle_t handle_;
  };

  explicit Handle(CUcontext context) : context_(context) {}
  // The first call creates the handle, which CUDA forbids during stream capture. Until then, cuDNN
  // need not be installed.
  Lease Acquire();
  // A stream that only the holder of the lease uses.
  CUstream own_stream() const { return stream_.get(); }

 private:
  struct Deleter {
    void operator()(cudnnHandle_t handle) const;
    void operator()(CUstream stream) const;
  };

  void Create();

  const CUcontext context_;
  std::mutex mutex_;
  std::unique_ptr<CUstream_st, Deleter> stream_;
  std::unique_ptr<cudnnContext, Deleter> handle_;
};

class Device {
 public:
  static Device& Get(int ordinal);

  const int ordinal;
  const CUcontext context;
  // Two handles, so that a second spent building a plan does not hold up other threads' launches.
  Handle planning;
  Handle launching;

 private:
  explicit Device(int ordinal);
};

}  // namespace jax_cudnn_ops
