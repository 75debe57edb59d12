#include "plan/replay.h"

#include <algorithm>
#include <atomic>

namespace jax_cudnn_ops {
namespace {

// XLA's allocator cycles through a few sets of addresses in a steady loop.
constexpr size_t kRemembered = 16;
// Past this, the graphs would take too long to build and too much memory to keep.
constexpr int64_t kMostGroups = 16;

std::atomic<int64_t> replays = 0;

struct GraphDeleter {
  void operator()(CUgraph graph) const {
    Warn(JCO_DRIVER_SYMBOL(cuGraphDestroy)(graph), "cuGraphDestroy");
  }
};
using Graph = std::unique_ptr<std::remove_pointer_t<CUgraph>, GraphDeleter>;

Graph Capture(CUstream stream, const std::function<void()>& enqueue) {
  CUgraph graph = nullptr;
  JCO_DRIVER(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  try {
    enqueue();
  } catch (...) {
    Warn(JCO_DRIVER_SYMBOL(cuStreamEndCapture)(stream, &graph), "cuStreamEndCapture");
    const Graph discarded(graph);
    throw;
  }
  JCO_DRIVER(cuStreamEndCapture, stream, &graph);
  return Graph(graph);
}

}  // namespace

void Replay::Deleter::operator()(CUgraphExec graph) const {
  Warn(JCO_DRIVER_SYMBOL(cuGraphExecDestroy)(graph), "cuGraphExecDestroy");
}

Replay::Executable Replay::Record(CUstream stream, const std::vector<Buffer>& buffers,
                                  const Enqueue& enqueue) {
  CUgraph graph;
  JCO_DRIVER(cuGraphCreate, &graph, 0);
  const Graph owner(graph);
  for (int64_t group = 0; group < buffers[0].groups; ++group) {
    const Graph branch = Capture(stream, [&] { enqueue(stream, buffers, group); });
    CUgraphNode node;
    JCO_DRIVER(cuGraphAddChildGraphNode, &node, graph, nullptr, 0, branch.get());
  }
  CUgraphExec executable;
  JCO_DRIVER(cuGraphInstantiateWithFlags, &executable, graph, 0);
  return Executable(executable);
}

std::list<Replay::Entry>::iterator Replay::Find(const std::vector<Buffer>& buffers) {
  return std::find_if(recent_.begin(), recent_.end(), [&](const Entry& known) {
    return std::equal(buffers.begin(), buffers.end(), known.buffers.begin(), known.buffers.end(),
                      [](const Buffer& a, const Buffer& b) { return a.data == b.data; });
  });
}

void Replay::Prepare(CUstream own_stream, const std::vector<Buffer>& buffers,
                     const Enqueue& enqueue) {
  while (recent_.size() > kRemembered) recent_.pop_back();
  const auto entry = Find(buffers);
  if (entry != recent_.end() && !entry->graph) {
    entry->graph = Record(own_stream, entry->buffers, enqueue);
  }
}

void Replay::Run(CUstream stream, const std::vector<Buffer>& buffers, const Enqueue& enqueue) {
  const auto entry = Find(buffers);
  if (entry != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, entry);
    if (entry->graph) {
      JCO_DRIVER(cuGraphLaunch, entry->graph.get(), stream);
      ++replays;
      return;
    }
  } else if (buffers[0].groups <= kMostGroups && recent_.size() < 2 * kRemembered) {
    recent_.push_front({buffers, nullptr});
  }
  for (int64_t group = 0; group < buffers[0].groups; ++group) enqueue(stream, buffers, group);
}

int64_t Replays() { return replays; }

}  // namespace jax_cudnn_ops
