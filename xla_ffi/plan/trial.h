// Runs a plan while it is being built, on memory of its own. A GPU has one trial at a time.
#pragma once

#include <functional>
#include <list>
#include <optional>

#include "plan/plan.h"
#include "plan/sample.h"

namespace jax_cudnn_ops {

class Trial {
 public:
  // Throws `Unsupported` if the GPU has no room for the request's tensors.
  explicit Trial(const PlanRequest& request);

  const Launch& launch() const { return launch_; }
  // Writes `bits` to every four bytes of every tensor.
  void Fill(uint32_t bits) const;
  // Fills every tensor with numbers that are modest in every float type, and of either sign.
  void FillWithNoise() const;
  // Of what `enqueue` writes to the last tensor. There is none if it returns false.
  std::optional<Sample> Result(const std::function<bool()>& enqueue) const;
  // The mean time on the GPU of so many calls of `enqueue`.
  float Milliseconds(int calls, const std::function<void()>& enqueue) const;

 private:
  // Ordered on a stream, since a plain cuMemFree waits for the whole device.
  class Memory {
   public:
    Memory(size_t bytes, CUstream stream);
    ~Memory();
    Memory(const Memory&) = delete;
    Memory& operator=(const Memory&) = delete;

    void* data() const { return reinterpret_cast<void*>(address_); }
    void Fill(uint32_t bits) const;
    void Repeat(const std::vector<uint32_t>& pattern) const;

   private:
    CUdeviceptr address_;
    size_t words_;
    CUstream stream_;
  };

  const std::lock_guard<std::mutex> turn_;
  const View& result_;
  Memory workspace_;
  std::list<Memory> tensors_;
  Launch launch_;
};

// Every float32 matmul plan carries the tensor-core note, though cuBLAS runs many without TF32.
// So this tries the plan, whose last tensor must be a sum of products of the others. Throws
// `Unsupported` if the plan rounds them, or if there is no memory for the trial.
void RequireExactProducts(const Plan& plan, const PlanRequest& request);

}  // namespace jax_cudnn_ops
