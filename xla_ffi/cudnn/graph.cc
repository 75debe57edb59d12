// cuDNN's graph API: the choice among a graph's candidate plans, and their launch.
#include <algorithm>
#include <atomic>
#include <optional>

#include "cudnn/errata.h"
#include "cudnn/graph_nodes.h"
#include "nvrtc/compiler.h"
#include "plan/disk_cache.h"
#include "plan/trial.h"
#include "plan/tuning.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace jax_cudnn_ops {
namespace {

// As in XLA, all candidates that come compiled enter the timing. Each of the others takes a third
// of a second or more to build, so it enters only from so near the top of the list. In eight bits
// the top is a poor guess: the fifth plan in int8, or the seventh in FP8, can be the fastest.
size_t WorthCompiling(cudnnDataType_t data) {
  return data == CUDNN_DATA_FP8_E4M3 ? 7 : data == CUDNN_DATA_INT8 ? 5 : 3;
}

std::atomic<int64_t> loaded = 0;

// Throws if a call has failed, as opposed to cuDNN having no plan.
fe::error_t UnlessFailed(fe::error_t status) {
  using Code = fe::error_code_t;
  for (const Code failure : {Code::GRAPH_EXECUTION_FAILED, Code::CUDA_API_FAILED,
                             Code::INVALID_CUDA_DEVICE, Code::HANDLE_ERROR}) {
    if (status.get_code() == failure) throw std::runtime_error(status.get_message());
  }
  // cudnn-frontend has one code for all that cuDNN itself returns.
  for (const char* failure : {"CUDNN_STATUS_EXECUTION_FAILED", "ALLOCATION_FAILED"}) {
    if (status.get_message().find(failure) != std::string::npos) {
      throw std::runtime_error(status.get_message());
    }
  }
  return status;
}

void Expect(fe::error_t status) {
  if (UnlessFailed(status).is_bad()) throw Unsupported(status.get_message());
}

// One plan of a graph.
class GraphPlan : public Plan {
 public:
  GraphPlan(std::shared_ptr<fe::graph::Graph> graph, int64_t index)
      : graph_(std::move(graph)), index_(index) {}

  // Null if this cuDNN does not take the bytes.
  static std::unique_ptr<GraphPlan> Deserialise(cudnnHandle_t handle, const std::string& bytes) {
    auto graph = std::make_shared<fe::graph::Graph>();
    try {
      Expect(graph->deserialize(handle, std::vector<uint8_t>(bytes.begin(), bytes.end()),
                                /*enforce_precompiled=*/true, /*run_warmup=*/false));
    } catch (const std::exception&) {
      return nullptr;
    }
    ++loaded;
    return std::make_unique<GraphPlan>(std::move(graph), 0);
  }

  // Not every engine's plans can be.
  std::optional<std::string> Serialise() const {
    std::vector<uint8_t> bytes;
    try {
      Expect(graph_->build_plan_at_index(index_));  // It is built, and this selects it.
      Expect(graph_->serialize(bytes));
    } catch (const std::exception&) {
      return std::nullopt;
    }
    return std::string(bytes.begin(), bytes.end());
  }

  // With what cudnn-frontend adds, which the candidates were not sifted by.
  size_t WorkspaceBytes() const {
    int64_t bytes;
    Expect(graph_->get_workspace_size_plan_at_index(index_, bytes));
    return bytes;
  }

  fe::error_t Execute(const Launch& launch) const {
    std::unordered_map<int64_t, void*> pointers;
    for (size_t i = 0; i < launch.tensors.size(); ++i) pointers[i + 1] = launch.tensors[i];
    return graph_->execute_plan_at_index(launch.handle, pointers, launch.workspace, index_);
  }

  void Run(const Launch& launch) const override { Expect(Execute(launch)); }

 private:
  std::shared_ptr<fe::graph::Graph> graph_;
  int64_t index_;
};

// The plans that cuDNN offers for a request, best first by its own guess.
class Candidates {
 public:
  explicit Candidates(const PlanRequest& request)
      : worth_compiling_(WorthCompiling(request.tensors.at(0).type.cudnn)) {
    const Json& parameters = request.parameters;
    const auto wide = request.tensors.at(0).type.cudnn == CUDNN_DATA_DOUBLE ? fe::DataType_t::DOUBLE
                                                                            : fe::DataType_t::FLOAT;
    graph_->set_intermediate_data_type(wide).set_compute_data_type(wide);
    GraphBuilder::Build(*graph_, parameters, request.tensors);
    std::vector<fe::NumericalNote_t> notes;
    for (const Json& note : List(parameters.at("exclude"))) {
      notes.push_back(ParseEnum<fe::NumericalNote_t>(note));
    }
    avoided_ = Integers(parameters.value("avoid", Json::array()), 0, 9999);
    for (const Json& node : List(parameters.at("nodes"))) {
      if (node.at("op") != "convolution") continue;
      is_convolution_ = true;
      for (const int64_t stride : Integers(node.at("strides"), 1, kMaxElements)) {
        largest_stride_ = std::max(largest_stride_, stride);
      }
    }
    Expect(graph_->validate());
    Expect(graph_->build_operation_graph(request.handle));
    // No check_support(): it would load a CUDA runtime, and with two installed the wrong one.
    Expect(graph_->create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
    graph_->deselect_numeric_notes(notes);
    graph_->deselect_workspace_greater_than(request.workspace_bytes);
  }

  GraphPlan At(int64_t index) const { return {graph_, index}; }

  int64_t BuildFirst() {
    std::string reason = "there is no engine";
    for (int64_t index = 0; index < graph_->get_execution_plan_count(); ++index) {
      fe::error_t status = Build(index);
      if (status.is_good()) return index;
      if (index == 0) reason = status.get_message();
    }
    throw Unsupported(reason);
  }

  // There is none if they could not be timed.
  std::optional<int64_t> BuildFastest(const Tuning& tuning) {
    const int64_t count = graph_->get_execution_plan_count(),
                  known = tuning.Remembered().value_or(-1);
    if (0 <= known && known < count && Build(known).is_good()) return known;
    std::vector<int64_t> built;
    for (int64_t index = BuildFirst(); index < count; ++index) {
      if (built.size() >= worth_compiling_ && NeedsCompiling(index)) continue;
      if (Build(index).is_good()) built.push_back(index);
    }
    const auto enqueue = [&](int64_t index, const Launch& launch) {
      return At(index).Execute(launch).is_good();
    };
    // Timing can reach an engine that few programs run. Most run the first that comes compiled.
    const auto witness = std::find_if_not(built.begin(), built.end(),
                                          [&](int64_t index) { return NeedsCompiling(index); });
    return tuning.Race(built, enqueue, witness == built.end() ? built.at(0) : *witness);
  }

 private:
  // Not by `deselect_engines`, which would take "eng5" to mean "eng58" too.
  bool IsBlocked(int64_t index) const {
    if (!is_convolution_) return false;
    int64_t engine;
    std::unordered_map<fe::KnobType_t, int64_t> knobs;
    Expect(graph_->get_engine_and_knobs_at_index(index, engine, knobs));
    const size_t version = JCO_CUDNN_SYMBOL(cudnnGetVersion)();
    return std::count(avoided_.begin(), avoided_.end(), engine) ||
           IsFaultyConvolutionEngine(engine, ComputeCapability(), version) ||
           (IsFaultyAtStride(engine, ComputeCapability(), largest_stride_) &&
            NeedsCompiling(index));
  }

  fe::error_t Build(int64_t index) {
    if (IsBlocked(index)) return {fe::error_code_t::GRAPH_NOT_SUPPORTED, "the engine is faulty"};
    return UnlessFailed(graph_->build_plan_at_index(index));
  }

  bool NeedsCompiling(int64_t index) const {
    std::vector<fe::BehaviorNote_t> notes;
    Expect(graph_->get_behavior_notes_for_plan_at_index(index, notes));
    return std::count(notes.begin(), notes.end(), fe::BehaviorNote_t::RUNTIME_COMPILATION);
  }

  const std::shared_ptr<fe::graph::Graph> graph_ = std::make_shared<fe::graph::Graph>();
  const size_t worth_compiling_;
  std::vector<int64_t> avoided_;
  bool is_convolution_ = false;
  int64_t largest_stride_ = 1;
};

std::unique_ptr<GraphPlan> LoadOrBuild(const PlanRequest& request) {
  const std::string problem = ProblemKey(
      request, {JCO_CUDNN_SYMBOL(cudnnGetVersion)(), JCO_CUDNN_SYMBOL(cudnnGetCudartVersion)(),
                NvrtcVersion(), CUDNN_FRONTEND_VERSION, JCO_GRAPH_SOURCES_DIGEST});
  const std::string key = "plan " + problem;
  if (const auto bytes = disk_cache::Read(key)) {
    if (auto plan = GraphPlan::Deserialise(request.handle, *bytes)) return plan;
  }
  Candidates candidates(request);
  const std::optional<int64_t> chosen = request.parameters.value("tune", false)
                                            ? candidates.BuildFastest(Tuning(request, problem))
                                            : candidates.BuildFirst();
  // A plan that should have been timed is not kept, so that a later process tries again.
  auto plan =
      std::make_unique<GraphPlan>(candidates.At(chosen ? *chosen : candidates.BuildFirst()));
  if (chosen && disk_cache::IsEnabled()) {
    if (const auto bytes = plan->Serialise()) disk_cache::Write(key, *bytes);
  }
  return plan;
}

}  // namespace

std::unique_ptr<Plan> PlanGraph(const PlanRequest& request) {
  AllowFields(request.parameters,
              {"nodes", "outputs", "masks", "exclude", "avoid", "exact", "tune"});
  [[maybe_unused]] static void* const library = fe::cudnn_dlhandle = CudnnLibrary();
  NvrtcLibrary();  // cuDNN compiles most plans with it.
  auto plan = LoadOrBuild(request);
  request.NeedWorkspace(plan->WorkspaceBytes());
  if (request.parameters.value("exact", false)) RequireExactProducts(*plan, request);
  return plan;
}

int64_t PlansLoaded() { return loaded; }

}  // namespace jax_cudnn_ops
