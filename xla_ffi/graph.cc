// cuDNN's graph API. The only file that includes cudnn-frontend, which is slow to compile.
#include <cudnn_frontend.h>

#include "exactness.h"
#include "plan.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace jax_cudnn_ops {
namespace {

namespace fe = cudnn_frontend;
using Value = std::shared_ptr<fe::graph::Tensor_attributes>;

void Expect(fe::error_t status) {
  if (status.is_bad()) throw Unsupported(status.get_message());
}

// cudnn-frontend reads an unknown name as NOT_SET.
template <typename Enum>
Enum ParseEnum(const Json& name) {
  const auto value = name.get<Enum>();
  Require(value != Enum::NOT_SET, "unknown name");
  return value;
}

void Describe(const Value& tensor, const View& view, int64_t uid) {
  tensor->set_uid(uid)
      .set_dim(view.dims)
      .set_stride(view.strides)
      .set_alignment(view.alignment)
      .set_data_type(fe::detail::convert_from_cudnn_type(view.type.cudnn));
}

Value AddPointwise(fe::graph::Graph& graph, const Json& node, const std::vector<Value>& inputs) {
  AllowFields(node, {"op", "inputs", "mode", "upper_clip", "alpha"});
  const auto mode = ParseEnum<fe::PointwiseMode_t>(node.at("mode"));
  Require(static_cast<int64_t>(inputs.size()) + 1 == fe::get_pointwise_mode_port_count(mode),
          "the mode takes another number of inputs");
  auto attributes = fe::graph::Pointwise_attributes().set_mode(mode);
  // Read as doubles: cudnn-frontend makes a JSON float a string of hex digits.
  if (node.contains("upper_clip")) attributes.set_relu_upper_clip(node["upper_clip"].get<double>());
  if (node.contains("alpha")) attributes.set_elu_alpha(node["alpha"].get<double>());
  if (inputs.size() == 1) return graph.pointwise(inputs[0], attributes);
  if (inputs.size() == 2) return graph.pointwise(inputs[0], inputs[1], attributes);
  return graph.pointwise(inputs[0], inputs[1], inputs[2], attributes);
}

Value AddMatmul(fe::graph::Graph& graph, const Json& node, const std::vector<Value>& inputs) {
  AllowFields(node, {"op", "inputs"});
  Require(inputs.size() == 2, "a matmul takes two inputs");
  return graph.matmul(inputs[0], inputs[1], fe::graph::Matmul_attributes());
}

Value AddConstant(fe::graph::Graph& graph, const Json& node, const std::vector<Value>&) {
  AllowFields(node, {"op", "inputs", "value"});
  return graph.tensor(
      fe::graph::Tensor_attributes(static_cast<float>(node.at("value").get<double>()))
          .set_dim({1, 1, 1})
          .set_stride({1, 1, 1}));
}

// Values are numbered: the input tensors, then the result of each node. `outputs` says which of
// them go to the remaining tensors.
void AddNodes(fe::graph::Graph& graph, const Json& parameters, const Views& views) {
  const Json& outputs = List(parameters.at("outputs"));
  Require(!outputs.empty() && outputs.size() < views.size(), "a graph has inputs and outputs");
  const size_t input_count = views.size() - outputs.size();

  std::vector<Value> values;
  for (size_t i = 0; i < input_count; ++i) {
    Require(views[i].dims.size() == views[0].dims.size() && views[i].dims.size() >= 3,
            "a graph's tensors have one rank, of at least 3");
    values.push_back(graph.tensor(fe::graph::Tensor_attributes()));
    Describe(values.back(), views[i], i + 1);
  }
  for (const Json& node : List(parameters.at("nodes"))) {
    std::vector<Value> inputs;
    for (const Json& index : List(node.at("inputs"))) {
      inputs.push_back(values[Integer(index, 0, values.size() - 1)]);
    }
    const auto add = Choose<decltype(&AddMatmul)>(node.at("op"), {{"constant", AddConstant},

                                                                  {"matmul", AddMatmul},
                                                                  {"pointwise", AddPointwise}});
    values.push_back(add(graph, node, inputs));
  }
  for (size_t i = input_count; i < views.size(); ++i) {
    const Value& output = values[Integer(outputs[i - input_count], input_count, values.size() - 1)];
    output->set_output(true);
    Describe(output, views[i], i + 1);
  }
}

class GraphPlan : public Plan {
 public:
  explicit GraphPlan(const PlanRequest& request) {
    AllowFields(request.parameters, {"nodes", "outputs", "exclude", "exact"});
    graph_.set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    AddNodes(graph_, request.parameters, request.tensors);
    std::vector<fe::NumericalNote_t> excluded;
    for (const Json& note : List(request.parameters.at("exclude"))) {
      excluded.push_back(ParseEnum<fe::NumericalNote_t>(note));
    }

    Expect(graph_.validate());
    Expect(graph_.build_operation_graph(request.handle));
    Expect(graph_.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
    graph_.deselect_numeric_notes(excluded).deselect_workspace_greater_than(
        request.workspace_bytes);
    // No check_support() first: it would load a CUDA runtime, and with two installed the wrong one.
    Expect(graph_.build_plans());
  }

  void Run(const Launch& launch) const override {
    std::unordered_map<int64_t, void*> pointers;
    for (size_t i = 0; i < launch.tensors.size(); ++i) pointers[i + 1] = launch.tensors[i];
    Expect(graph_.execute(launch.handle, pointers, launch.workspace));
  }

 private:
  fe::graph::Graph graph_;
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
