// Replays a call of very many launches from a CUDA graph.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "device/device.h"

namespace jax_cudnn_ops {

// The graphs of one call site on one device. Not thread-safe.
class Replay {
 public:
  // Enqueues one group's work on a stream.
  using Enqueue = std::function<void(CUstream, int64_t group)>;

  // A graph holds its buffers' addresses, so it is recorded when `addresses` come a second time.
  // In it, the groups run side by side.
  void Run(const Device& device, CUstream stream, std::vector<void*> addresses, int64_t groups,
           const Enqueue& enqueue);

 private:
  struct Deleter {
    void operator()(CUgraphExec graph) const;
  };
  using Executable = std::unique_ptr<std::remove_pointer_t<CUgraphExec>, Deleter>;
  struct Entry {
    std::vector<void*> addresses;
    Executable graph;
  };

  static Executable Record(CUstream stream, int64_t groups, const Enqueue& enqueue);

  std::list<Entry> recent_;  // The latest first.
};

// How many graphs this process has launched.
int64_t Replays();

}  // namespace jax_cudnn_ops
