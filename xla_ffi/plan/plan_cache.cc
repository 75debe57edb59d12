#include "plan/plan_cache.h"

#include <atomic>
#include <cstdio>
#include <list>
#include <map>
#include <tuple>

#include "plan/weak_cache.h"

namespace jax_cudnn_ops {
namespace {

using SharedPlan = std::shared_ptr<const Plan>;

std::atomic<int64_t> built = 0, alive = 0;
std::atomic<bool> keeps_latest = false;

// Holds the plans that were built for a question, until an executable does.
class WaitingRoom {
 public:
  void Set(int device, const SharedPlan& plan, bool is_waiting) {
    const std::lock_guard lock(mutex_);
    std::list<SharedPlan>& waiting = waiting_[device];
    waiting.remove(plan);
    if (is_waiting) waiting.push_back(plan);
    if (waiting.size() > kMostWaiting) waiting.pop_front();
  }

 private:
  static constexpr size_t kMostWaiting = 512;  // What is lowered may never run.

  std::mutex mutex_;
  std::map<int, std::list<SharedPlan>> waiting_;
};

// XLA may drop an executable on any thread, with any context current or none.
struct PlanDeleter {
  void operator()(const Plan* plan) const noexcept {
    try {
      const ContextScope scope(context);
      delete plan;
      --alive;
    } catch (const std::exception& error) {
      std::fprintf(stderr, "jax_cudnn_ops: a plan was not freed: %s\n", error.what());
    }
  }

  CUcontext context;
};

SharedPlan Build(Device& device, const Json& description, size_t workspace_bytes) {
  const Json& routine = description.at("routine");
  std::optional<Handle::Lease> handle;
  if (UsesCudnn(routine)) handle = device.LeaseForPlanning();
  const ContextScope scope(device.context);
  std::unique_ptr<Plan> plan =
      FindPlanner(routine)({description.at("parameters"), ParseViews(description.at("tensors")),
                            workspace_bytes, device, handle ? handle->get() : nullptr});
  ++built;
  ++alive;
  return {plan.release(), PlanDeleter{device.context}};
}

}  // namespace

SharedPlan GetPlan(Device& device, const Json& description, size_t workspace_bytes,
                   Purpose purpose) {
  // Never destroyed: at exit, CUDA may have shut down first.
  static auto& plans = *new WeakCache<std::tuple<int, size_t, std::string>, Plan>;
  static auto& room = *new WaitingRoom;
  const SharedPlan plan = plans.Get({device.ordinal, workspace_bytes, description.dump()},
                                    [&] { return Build(device, description, workspace_bytes); });
  room.Set(device.ordinal, plan, purpose == Purpose::kQuestion || keeps_latest);
  return plan;
}

void KeepLatestPlans() { keeps_latest = true; }

int64_t PlansBuilt() { return built; }

int64_t PlansAlive() { return alive; }

}  // namespace jax_cudnn_ops
