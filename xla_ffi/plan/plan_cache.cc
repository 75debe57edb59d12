#include "plan/plan_cache.h"

#include <atomic>
#include <cstdio>
#include <list>
#include <map>
#include <tuple>

namespace jax_cudnn_ops {
namespace {

using SharedPlan = std::shared_ptr<const Plan>;

std::atomic<int64_t> built = 0, alive = 0;
std::atomic<bool> keeps_latest = false;

class PlanCache {
 public:
  using Key = std::tuple<int, size_t, std::string>;

  SharedPlan Find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto entry = plans_.find(key);
    return entry == plans_.end() ? nullptr : entry->second.lock();
  }

  void Insert(const Key& key, const SharedPlan& plan) {
    const std::lock_guard lock(mutex_);
    for (auto entry = plans_.begin(); entry != plans_.end();) {
      entry = entry->second.expired() ? plans_.erase(entry) : std::next(entry);
    }
    plans_[key] = plan;
  }

  void SetWaiting(int device, const SharedPlan& plan, bool is_waiting) {
    const std::lock_guard lock(mutex_);
    std::list<SharedPlan>& waiting = waiting_[device];
    waiting.remove(plan);
    if (is_waiting) waiting.push_back(plan);
    if (waiting.size() > kMostWaiting) waiting.pop_front();
  }

 private:
  static constexpr size_t kMostWaiting = 512;  // What is lowered may never run.

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<const Plan>> plans_;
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

SharedPlan Build(Device& device, cudnnHandle_t handle, const Json& description,
                 size_t workspace_bytes) {
  const ContextScope scope(device.context);
  std::unique_ptr<Plan> plan = FindPlanner(description.at("routine"))(
      {description.at("parameters"), ParseViews(description.at("tensors")), workspace_bytes, handle,
       handle ? device.planning.own_stream() : nullptr});
  ++built;
  ++alive;
  return {plan.release(), PlanDeleter{device.context}};
}

}  // namespace

SharedPlan GetPlan(Device& device, const Json& description, size_t workspace_bytes,
                   Purpose purpose) {
  // Never destroyed: at exit, CUDA may have shut down first.
  static auto& cache = *new PlanCache;
  const PlanCache::Key key(device.ordinal, workspace_bytes, description.dump());
  SharedPlan plan = cache.Find(key);
  if (!plan && !UsesCudnn(description.at("routine"))) {
    cache.Insert(key, plan = Build(device, nullptr, description, workspace_bytes));
  } else if (!plan) {
    const Handle::Lease handle = device.planning.Acquire();
    plan = cache.Find(key);  // The thread that we waited for may have built it.
    if (!plan) cache.Insert(key, plan = Build(device, handle.get(), description, workspace_bytes));
  }
  cache.SetWaiting(device.ordinal, plan, purpose == Purpose::kQuestion || keeps_latest);
  return plan;
}

void KeepLatestPlans() { keeps_latest = true; }

int64_t PlansBuilt() { return built; }

int64_t PlansAlive() { return alive; }

}  // namespace jax_cudnn_ops
