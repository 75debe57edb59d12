// Builds a cuDNN graph from its JSON. Part of graph.cc, since cudnn-frontend is slow to compile.
#pragma once

#include <cudnn_frontend.h>

#include "device/device.h"
#include "plan/view.h"

namespace jax_cudnn_ops {

namespace fe = cudnn_frontend;

// cudnn-frontend reads an unknown name as NOT_SET.
template <typename Enum>
Enum ParseEnum(const Json& name) {
  const auto value = name.get<Enum>();
  Require(value != Enum::NOT_SET, "unknown name");
  return value;
}

class GraphBuilder {
 public:
  // Values are numbered: the input tensors, then the results of each node. `outputs` says which of
  // them go to the remaining tensors. A tensor's id is its number plus one.
  static void Build(fe::graph::Graph& graph, const Json& parameters, const Views& views) {
    GraphBuilder builder(graph, parameters.value("masks", Json::array()), views);
    const Json& outputs = List(parameters.at("outputs"));
    Require(!outputs.empty() && outputs.size() < views.size(), "a graph has inputs and outputs");
    const size_t input_count = views.size() - outputs.size();

    Values values;
    for (size_t i = 0; i < input_count; ++i) {
      builder.Describe(values.emplace_back(graph.tensor(fe::graph::Tensor_attributes())), i);
    }
    for (const Json& node : List(parameters.at("nodes"))) {
      Values inputs;
      for (const Json& index : List(node.at("inputs"))) {
        inputs.push_back(values[Integer(index, 0, values.size() - 1)]);
      }
      for (const Value& result : builder.Add(node, inputs)) values.push_back(result);
    }
    for (size_t i = input_count; i < views.size(); ++i) {
      const Value& output =
          values[Integer(outputs[i - input_count], input_count, values.size() - 1)];
      output->set_output(true);
      builder.Describe(output, i);
    }
    for (const Value& value : builder.shapeless_) {
      Require(!value->get_dim().empty(), "a gradient, or a result of attention, is an output");
    }
  }

 private:
  using Value = std::shared_ptr<fe::graph::Tensor_attributes>;
  using Values = std::vector<Value>;
  enum class NormKind { kBatch, kLayer, kRms };

  GraphBuilder(fe::graph::Graph& graph, const Json& masks, const Views& views)
      : graph_(graph), views_(views), masks_(Integers(masks, 1, views.size() - 1)) {}

  // A mask holds one bit for each element of the first tensor.
  void Describe(const Value& tensor, size_t index) const {
    const View& view = views_[index];
    const bool is_mask = std::count(masks_.begin(), masks_.end(), index);
    if (is_mask) view.RequireVector(CUDNN_DATA_UINT8, (views_[0].Span() + 7) / 8);
    const View& shape = is_mask ? views_[0] : view;
    Require(shape.dims.size() == views_[0].dims.size() && shape.dims.size() >= 3,
            "a graph's tensors have one rank, of at least 3");
    tensor->set_uid(index + 1)
        .set_dim(shape.dims)
        .set_stride(shape.strides)
        .set_alignment(view.alignment)
        .set_data_type(is_mask ? fe::DataType_t::BOOLEAN : TypeOf(view.type));
  }

  static fe::DataType_t TypeOf(ElementType type) {
    return fe::detail::convert_from_cudnn_type(type.cudnn);
  }

  // A node computes in the graph's float type, unless it names another. Its result has that type.
  template <typename Attributes, typename Make>
  static Value Computed(const Json& node, Attributes attributes, Make make) {
    if (!node.contains("compute")) return make(attributes);
    const fe::DataType_t type = TypeOf(ElementType::Parse(node["compute"]));
    const Value result = make(attributes.set_compute_data_type(type));
    result->set_data_type(type);
    return result;
  }

  static NormKind KindOf(const Json& node) {
    return Choose<NormKind>(
        node.at("kind"),
        {{"batch", NormKind::kBatch}, {"layer", NormKind::kLayer}, {"rms", NormKind::kRms}});
  }

  template <size_t count>
  static Values All(const std::array<Value, count>& results) {
    Values values;
    for (const Value& result : results) {
      if (result) values.push_back(result);
    }
    return values;
  }

  // cudnn-frontend cannot infer these shapes, and reads past the end of one that is missing.
  Values MustBeOutputs(Values values) {
    shapeless_.insert(shapeless_.end(), values.begin(), values.end());
    return values;
  }

  static void RequireInputs(const Values& inputs, size_t count) {
    Require(inputs.size() == count, "the node takes another number of inputs");
  }

  Values Add(const Json& node, Values& inputs) {
    using Method = Values (GraphBuilder::*)(const Json&, Values&);
    const auto method =
        Choose<Method>(node.at("op"), {{"attention", &GraphBuilder::Attention},
                                       {"attention_backward", &GraphBuilder::AttentionBackward},
                                       {"constant", &GraphBuilder::Constant},
                                       {"convolution", &GraphBuilder::Convolution},
                                       {"matmul", &GraphBuilder::Matmul},
                                       {"norm", &GraphBuilder::Norm},
                                       {"norm_backward", &GraphBuilder::NormBackward},
                                       {"pointwise", &GraphBuilder::Pointwise}});
    return (this->*method)(node, inputs);
  }

  Values Constant(const Json& node, Values&) {
    AllowFields(node, {"op", "inputs", "value"});
    const std::vector<int64_t> ones(views_[0].dims.size(), 1);
    const auto value = static_cast<float>(node.at("value").get<double>());
    return {graph_.tensor(fe::graph::Tensor_attributes(value).set_dim(ones).set_stride(ones))};
  }

  Values Pointwise(const Json& node, Values& in) {
    AllowFields(node, {"op", "inputs", "mode", "upper_clip", "alpha", "dtype", "compute"});
    const auto mode = ParseEnum<fe::PointwiseMode_t>(node.at("mode"));
    RequireInputs(in, fe::get_pointwise_mode_port_count(mode) - 1);
    auto attributes = fe::graph::Pointwise_attributes().set_mode(mode);
    // Read as doubles: cudnn-frontend makes a JSON float a string of hex digits.
    if (node.contains("upper_clip")) {
      attributes.set_relu_upper_clip(node["upper_clip"].get<double>());
    }
    if (node.contains("alpha")) attributes.set_elu_alpha(node["alpha"].get<double>());
    const Value result = Computed(node, attributes, [&](const auto& all) {
      return in.size() == 1   ? graph_.pointwise(in[0], all)
             : in.size() == 2 ? graph_.pointwise(in[0], in[1], all)
                              : graph_.pointwise(in[0], in[1], in[2], all);
    });
    if (node.contains("dtype")) result->set_data_type(TypeOf(ElementType::Parse(node["dtype"])));
    return {result};
  }

  Values Matmul(const Json& node, Values& in) {
    AllowFields(node, {"op", "inputs"});
    RequireInputs(in, 2);
    return {graph_.matmul(in[0], in[1], fe::graph::Matmul_attributes())};
  }

  // Of x, w and y, in that order, takes two and gives the `wanted` one.
  Values Convolution(const Json& node, Values& in) {
    AllowFields(node, {"op", "inputs", "wanted", "padding", "strides", "dilation", "compute"});
    RequireInputs(in, 2);
    const auto per_axis = [&](const char* field, int64_t low) {
      const auto values = Integers(node.at(field), low, kMaxElements);
      Require(values.size() + 2 == views_[0].dims.size(), "a window has one entry for each axis");
      return values;
    };
    const auto with_window = [&](auto attributes) {
      attributes.set_padding(per_axis("padding", 0));
      attributes.set_stride(per_axis("strides", 1)).set_dilation(per_axis("dilation", 1));
      return attributes;
    };
    Require(node.at("wanted") == "y" || !node.contains("compute"), "a gradient is in floats");
    switch (Choose<char>(node.at("wanted"), {{"x", 'x'}, {"w", 'w'}, {"y", 'y'}})) {
      case 'x':
        return MustBeOutputs(
            {graph_.conv_dgrad(in[1], in[0], with_window(fe::graph::Conv_dgrad_attributes()))});
      case 'w':
        return MustBeOutputs(
            {graph_.conv_wgrad(in[1], in[0], with_window(fe::graph::Conv_wgrad_attributes()))});
      default:
        return {Computed(node, with_window(fe::graph::Conv_fprop_attributes()),
                         [&](const auto& all) { return graph_.conv_fprop(in[0], in[1], all); })};
    }
  }

  // Takes epsilon, x, scale and bias, and gives y, the mean and the inverse deviation. An RMS norm
  // lacks the bias and the mean. A batch norm also takes a running mean, a running variance and a
  // momentum, and gives the next two.
  Values Norm(const Json& node, Values& in) {
    AllowFields(node, {"op", "inputs", "kind"});
    const auto training = [&](auto attributes) {
      return attributes.set_forward_phase(fe::NormFwdPhase_t::TRAINING).set_epsilon(in[0]);
    };
    const NormKind kind = KindOf(node);
    RequireInputs(in, kind == NormKind::kBatch ? 7 : kind == NormKind::kRms ? 3 : 4);
    switch (kind) {
      case NormKind::kBatch: {
        fe::graph::Batchnorm_attributes attributes;
        attributes.set_epsilon(in[0]).set_previous_running_stats(in[4], in[5], in[6]);
        return All(graph_.batchnorm(in[1], in[2], in[3], attributes));
      }
      case NormKind::kLayer:
        return All(
            graph_.layernorm(in[1], in[2], in[3], training(fe::graph::Layernorm_attributes())));
      default:
        return All(graph_.rmsnorm(in[1], in[2], training(fe::graph::Rmsnorm_attributes())));
    }
  }

  // Takes dy, x, scale, the mean and the inverse deviation, and gives the gradients of x, scale
  // and bias. An RMS norm lacks the mean and the bias.
  Values NormBackward(const Json& node, Values& in) {
    AllowFields(node, {"op", "inputs", "kind"});
    const auto saved = [&](auto attributes) {
      return attributes.set_saved_mean_and_inv_variance(in[3], in[4]);
    };
    const NormKind kind = KindOf(node);
    RequireInputs(in, kind == NormKind::kRms ? 4 : 5);
    switch (kind) {
      case NormKind::kBatch:
        return All(graph_.batchnorm_backward(in[0], in[1], in[2],
                                             saved(fe::graph::Batchnorm_backward_attributes())));
      case NormKind::kLayer:
        return All(graph_.layernorm_backward(in[0], in[1], in[2],
                                             saved(fe::graph::Layernorm_backward_attributes())));
      default:
        return All(graph_.rmsnorm_backward(
            in[0], in[1], in[2], in[3], fe::graph::Rmsnorm_backward_attributes().has_dbias(false)));
    }
  }

  // Takes the query, the key and the value, as (batch, heads, positions, size), and gives the
  // result and perhaps the log of each softmax's sum.
  Values Attention(const Json& node, Values& in) {
    AllowFields(
        node, {"op", "inputs", "scale", "left", "right", "has_bias", "has_lengths", "statistics"});
    auto attributes = AttentionOptions<fe::graph::SDPA_attributes>(node, in, 3);
    attributes.set_generate_stats(node.at("statistics").get<bool>());
    return MustBeOutputs(All(graph_.sdpa(in[0], in[1], in[2], attributes)));
  }

  // Takes those three, the result, its gradient and the statistics, and gives the gradients of the
  // three and perhaps of the bias.
  Values AttentionBackward(const Json& node, Values& in) {
    AllowFields(node, {"op", "inputs", "scale", "left", "right", "has_bias", "has_lengths",
                       "bias_gradient", "deterministic"});
    auto attributes = AttentionOptions<fe::graph::SDPA_backward_attributes>(node, in, 6);
    attributes.set_deterministic_algorithm(node.at("deterministic").get<bool>());
    Value bias_gradient;
    if (node.at("bias_gradient").get<bool>()) {
      attributes.set_dbias(bias_gradient = graph_.tensor(fe::graph::Tensor_attributes()));
    }
    const auto [dq, dk, dv] =
        graph_.sdpa_backward(in[0], in[1], in[2], in[3], in[4], in[5], attributes);
    return MustBeOutputs(All(std::array{dq, dk, dv, bias_gradient}));
  }

  // After its `required` inputs a node may take a bias, and then the lengths of queries and keys.
  // Query `i` sees the keys from `i - left` to `i + right`.
  template <typename Attributes>
  Attributes AttentionOptions(const Json& node, const Values& in, size_t required) {
    const bool has_bias = node.at("has_bias"), has_lengths = node.at("has_lengths");
    RequireInputs(in, required + has_bias + 2 * has_lengths);
    for (const Value& input : in)
      Require(input->get_dim().size() == 4, "attention takes tensors of rank 4");
    // Otherwise cudnn-frontend asks a CUDA runtime, and with two installed the wrong one.
    graph_.set_sm_version(ComputeCapability());
    Attributes attributes;
    attributes.set_attn_scale(static_cast<float>(node.at("scale").get<double>()));
    constexpr int kWidest = std::numeric_limits<int>::max() - 1;
    if (node.contains("left"))
      attributes.set_diagonal_band_left_bound(Integer(node["left"], 0, kWidest) + 1);
    if (node.contains("right"))
      attributes.set_diagonal_band_right_bound(Integer(node["right"], 0, kWidest));
    if (has_bias) attributes.set_bias(in[required]);
    if (has_lengths)
      attributes.set_padding_mask(true).set_seq_len_q(in.end()[-2]).set_seq_len_kv(in.back());
    return attributes;
  }

  fe::graph::Graph& graph_;
  const Views& views_;
  const std::vector<int64_t> masks_;
  Values shapeless_;
};

}  // namespace jax_cudnn_ops
