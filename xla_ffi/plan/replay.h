// Replays a call of very many launches from a CUDA graph.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "plan/plan.h"

namespace jax_cudnn_ops {

// The graphs of one call site on one device. Not thread-safe.
class Replay {
 public:
  // Enqueues one group's work on a stream.
  using Enqueue = std::function<void(CUstream, const std::vector<Buffer>&, int64_t group)>;

  // A graph holds its buffers' addresses, so one is recorded when those come a second time. In it,
  // the groups run side by side. Call this before the execution: it allocates, which can deadlock
  // against a collective in flight.
  void Prepare(CUstream own_stream, const std::vector<Buffer>& buffers, const Enqueue& enqueue);
  void Run(CUstream stream, const std::vector<Buffer>& buffers, const Enqueue& enqueue);

 private:
  struct Deleter {
    void operator()(CUgraphExec graph) const;
  };
  using Executable = std::unique_ptr<std::remove_pointer_t<CUgraphExec>, Deleter>;
  struct Entry {
    std::vector<Buffer> buffers;
    Executable graph;
  };

  static Executable Record(CUstream stream, const std::vector<Buffer>& buffers,
                           const Enqueue& enqueue);
  std::list<Entry>::iterator Find(const std::vector<Buffer>& buffers);

  std::list<Entry> recent_;  // The latest first.
};

// How many graphs this process has launched.
int64_t Replays();

}  // namespace jax_cudnn_ops
