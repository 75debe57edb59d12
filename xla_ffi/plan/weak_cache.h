// Shares values for as long as someone holds them.
#pragma once

#include <map>
#include <memory>
#include <mutex>

namespace jax_cudnn_ops {

template <typename Key, typename Value>
class WeakCache {
 public:
  // Calls `make` unless the value is alive. Threads wait only for those with the same key.
  template <typename Make>
  std::shared_ptr<const Value> Get(const Key& key, Make make) {
    const std::shared_ptr<Slot> slot = Find(key);
    const std::lock_guard lock(slot->mutex);
    std::shared_ptr<const Value> value = slot->value.lock();
    if (!value) slot->value = value = make();
    return value;
  }

 private:
  struct Slot {
    std::mutex mutex;
    std::weak_ptr<const Value> value;
  };

  std::shared_ptr<Slot> Find(const Key& key) {
    const std::lock_guard lock(mutex_);
    if (const auto known = slots_.find(key); known != slots_.end()) return known->second;
    for (auto entry = slots_.begin(); entry != slots_.end();) {
      entry = IsUnused(entry->second) ? slots_.erase(entry) : std::next(entry);
    }
    return slots_[key] = std::make_shared<Slot>();
  }

  static bool IsUnused(const std::shared_ptr<Slot>& slot) {
    if (slot.use_count() > 1) return false;
    const std::lock_guard lock(slot->mutex);
    return slot->value.expired();
  }

  std::mutex mutex_;
  std::map<Key, std::shared_ptr<Slot>> slots_;
};

}  // namespace jax_cudnn_ops
