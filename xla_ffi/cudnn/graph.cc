// cuDNN's graph API: the choice among a graph's candidate plans, and their launch.
#include <chrono>
#include <optional>

#include "cudnn/errata.h"
#include "cudnn/graph_nodes.h"
#include "cudnn/trial.h"
#include "cudnn/tuning.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace jax_cudnn_ops {
namespace {

// Timing stops after this long, and takes no more plans that need compiling after half of it.
constexpr std::chrono::milliseconds kTuningTime(900);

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

class GraphPlan : public Plan {
 public:
  explicit GraphPlan(const PlanRequest& request) {
    const Json& parameters = request.parameters;
    AllowFields(parameters, {"nodes", "outputs", "masks", "exclude", "avoid", "exact", "tune"});
    const auto wide = request.tensors.at(0).type.cudnn == CUDNN_DATA_DOUBLE ? fe::DataType_t::DOUBLE
                                                                            : fe::DataType_t::FLOAT;
    graph_.set_intermediate_data_type(wide).set_compute_data_type(wide);
    GraphBuilder::Build(graph_, parameters, request.tensors);
    ListCandidates(request);
    // No check_support() first: it would load a CUDA runtime, and with two installed the wrong one.
    parameters.value("tune", false) ? BuildFastest(request) : BuildFirst();
    int64_t needed;  // With what cudnn-frontend adds, which the candidates were not sifted by.
    Expect(graph_.get_workspace_size_plan_at_index(chosen_, needed));
    request.NeedWorkspace(needed);
  }

  void Run(const Launch& launch) const override { Expect(Execute(launch, chosen_)); }

 private:
  void ListCandidates(const PlanRequest& request) {
    std::vector<fe::NumericalNote_t> notes;
    for (const Json& note : List(request.parameters.at("exclude"))) {
      notes.push_back(ParseEnum<fe::NumericalNote_t>(note));
    }
    avoided_ = Integers(request.parameters.value("avoid", Json::array()), 0, 9999);
    for (const Json& node : List(request.parameters.at("nodes"))) {
      is_convolution_ |= node.at("op") == "convolution";
    }
    Expect(graph_.validate());
    Expect(graph_.build_operation_graph(request.handle));
    Expect(graph_.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
    graph_.deselect_numeric_notes(notes);
    graph_.deselect_workspace_greater_than(request.workspace_bytes);
  }

  // Not by `deselect_engines`, which would take "eng5" to mean "eng58" too.
  bool IsBlocked(int64_t index) const {
    if (!is_convolution_) return false;
    int64_t engine;
    std::unordered_map<fe::KnobType_t, int64_t> knobs;
    Expect(graph_.get_engine_and_knobs_at_index(index, engine, knobs));
    const size_t version = JCO_CUDNN_SYMBOL(cudnnGetVersion)();
    return std::count(avoided_.begin(), avoided_.end(), engine) ||
           IsFaultyConvolutionEngine(engine, ComputeCapability(), version);
  }

  fe::error_t Build(int64_t index) {
    if (IsBlocked(index)) return {fe::error_code_t::GRAPH_NOT_SUPPORTED, "the engine is faulty"};
    return UnlessFailed(graph_.build_plan_at_index(index));
  }

  void BuildFirst() {
    std::string reason = "there is no engine";
    for (chosen_ = 0; chosen_ < graph_.get_execution_plan_count(); ++chosen_) {
      fe::error_t status = Build(chosen_);
      if (status.is_good()) return;
      if (chosen_ == 0) reason = status.get_message();
    }
    throw Unsupported(reason);
  }

  void BuildFastest(const PlanRequest& request) {
    const TuningRecord record(request);
    chosen_ = record.Read().value_or(-1);
    const bool is_known = 0 <= chosen_ && chosen_ < graph_.get_execution_plan_count();
    if (is_known && Build(chosen_).is_good()) return;
    BuildFirst();
    if (Tune(request)) record.Write(chosen_);
  }

  bool Tune(const PlanRequest& request) {
    std::optional<Trial> trial;
    try {
      trial.emplace(request);
    } catch (const Unsupported&) {
      return false;  // With no memory to time them in, the heuristic's choice stands.
    }
    trial->Fill(0x3c3c3c3c);  // A modest number in every float type.
    const auto start = std::chrono::steady_clock::now();
    float best = INFINITY;
    for (int64_t index = chosen_; index < graph_.get_execution_plan_count(); ++index) {
      const auto spent = std::chrono::steady_clock::now() - start;
      if (spent > kTuningTime) break;
      if (spent > kTuningTime / 2 && NeedsCompiling(index)) continue;
      // The first launch loads the kernel.
      if (Build(index).is_bad() || Execute(trial->launch(), index).is_bad()) {
        continue;
      }
      const auto enqueue = [&] { Expect(Execute(trial->launch(), index)); };
      if (trial->Milliseconds(1, enqueue) > 2 * best) continue;
      if (const float time = trial->Milliseconds(5, enqueue); time < best) {
        best = time;
        chosen_ = index;
      }
    }
    return true;
  }

  bool NeedsCompiling(int64_t index) const {
    std::vector<fe::BehaviorNote_t> notes;
    Expect(graph_.get_behavior_notes_for_plan_at_index(index, notes));
    return std::count(notes.begin(), notes.end(), fe::BehaviorNote_t::RUNTIME_COMPILATION);
  }

  fe::error_t Execute(const Launch& launch, int64_t index) const {
    std::unordered_map<int64_t, void*> pointers;
    for (size_t i = 0; i < launch.tensors.size(); ++i) pointers[i + 1] = launch.tensors[i];
    return graph_.execute_plan_at_index(launch.handle, pointers, launch.workspace, index);
  }

  fe::graph::Graph graph_;
  std::vector<int64_t> avoided_;
  bool is_convolution_ = false;
  int64_t chosen_;
};

}  // namespace

std::unique_ptr<Plan> PlanGraph(const PlanRequest& request) {
  [[maybe_unused]] static void* const library = fe::cudnn_dlhandle = CudnnLibrary();
  NvrtcLibrary();  // cuDNN compiles most plans with it.
  auto plan = std::make_unique<GraphPlan>(request);
  if (request.parameters.value("exact", false)) RequireExactProducts(*plan, request);
  return plan;
}

}  // namespace jax_cudnn_ops
