// The cuDNN handles of each GPU.
#pragma once

#include <list>
#include <mutex>
#include <optional>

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

struct StreamDeleter {
  void operator()(CUstream stream) const;
};
using Stream = std::unique_ptr<CUstream_st, StreamDeleter>;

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
  // The same, unless another thread has it.
  std::optional<Lease> TryAcquire();
  // A stream that only the holder of the lease uses.
  CUstream own_stream() const { return stream_.get(); }

 private:
  struct Deleter {
    void operator()(cudnnHandle_t handle) const;
  };

  Lease Lend(std::unique_lock<std::mutex> lock);

  const CUcontext context_;
  std::mutex mutex_;
  Stream stream_;
  std::unique_ptr<cudnnContext, Deleter> handle_;
};

class Device {
 public:
  static Device& Get(int ordinal);

  // A handle with which to build a plan. That can take a second, so no thread waits for another.
  Handle::Lease LeaseForPlanning();

  const int ordinal;
  const CUcontext context;
  Handle launching;
  std::mutex trial_mutex;
  const Stream trial_stream;

 private:
  explicit Device(int ordinal);

  std::mutex planning_mutex_;
  std::list<Handle> planning_;  // Plans may point to the handle that built them, so all stay.
};

}  // namespace jax_cudnn_ops
