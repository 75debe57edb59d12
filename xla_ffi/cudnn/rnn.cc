// One direction of one recurrent layer, over time-major sequences of equal length.
#include <array>

#include "plan/plan.h"

namespace jax_cudnn_ops {
namespace {

JCO_DEFINE_DESCRIPTOR(RNN)
JCO_DEFINE_DESCRIPTOR(RNNData)

enum class Pass { kInference, kTraining, kDataGradient, kWeightGradient };
enum Role { kX, kY, kH, kC, kLastH, kLastC, kWeights, kReserve, kRoles };

// What a tensor is: a value, or its gradient if the name starts with "d_".
struct Slot {
  explicit Slot(const std::string& name)
      : gradient(name.rfind("d_", 0) == 0),
        role(Choose<Role>(name.substr(gradient ? 2 : 0), {{"x", kX},
                                                          {"y", kY},
                                                          {"h", kH},
                                                          {"c", kC},
                                                          {"last_h", kLastH},
                                                          {"last_c", kLastC},
                                                          {"weights", kWeights},
                                                          {"reserve", kReserve}})) {}

  bool gradient;
  Role role;
};

struct Sizes {
  explicit Sizes(const Json& sizes)
      : steps(Integer(sizes.at("steps"), 1, 65535)),
        batch(Integer(sizes.at("batch"), 1, 1 << 24)),
        input(Integer(sizes.at("input"), 1, 1 << 20)),
        hidden(Integer(sizes.at("hidden"), 1, 1 << 20)),
        output(Integer(sizes.at("output"), 1, hidden)) {
    AllowFields(sizes, {"steps", "batch", "input", "hidden", "output"});
  }

  int steps, batch, input, hidden, output;
};

// Tensors: flat vectors, which the parameter `roles` names.
class RnnPlan : public Plan {
 public:
  RnnPlan(const PlanRequest& request, cudnnRNNAlgo_t algorithm)
      : sizes_(request.parameters.at("sizes")),
        pass_(Choose<Pass>(request.parameters.at("pass"),
                           {{"inference", Pass::kInference},
                            {"training", Pass::kTraining},
                            {"data_gradient", Pass::kDataGradient},
                            {"weight_gradient", Pass::kWeightGradient}})) {
    AllowFields(request.parameters,
                {"pass", "roles", "sizes", "cell", "clip", "tf32", "persistent"});
    Require(!request.tensors.empty(), "the routine takes tensors");
    const ElementType type = request.tensors[0].type;
    DescribeLayer(request.parameters, type, algorithm);
    x_ = DescribeSequences(type, sizes_.input);
    y_ = DescribeSequences(type, sizes_.output);
    h_ = DescribeState(type, sizes_.output);
    c_ = DescribeState(type, sizes_.hidden);

    size_t workspace_bytes;
    JCO_CUDNN(cudnnGetRNNWeightSpaceSize, request.handle, layer_.get(), &weight_bytes_);
    JCO_CUDNN(cudnnGetRNNTempSpaceSizes, request.handle, layer_.get(), Mode(), x_.get(),
              &workspace_bytes, &reserve_bytes_);
    request.NeedWorkspace(workspace_bytes);

    const Json& roles = List(request.parameters.at("roles"));
    Require(roles.size() == request.tensors.size(), "each tensor has one role");
    for (size_t i = 0; i < roles.size(); ++i) {
      CheckTensor(request.tensors[i], slots_.emplace_back(roles[i].get<std::string>()).role, type);
    }
  }

  void Run(const Launch& launch) const override {
    std::array<void*, kRoles> at = {}, d = {};  // cuDNN takes null for what a cell lacks.
    for (size_t i = 0; i < slots_.size(); ++i) {
      (slots_[i].gradient ? d : at)[slots_[i].role] = launch.tensors[i];
    }
    if (pass_ == Pass::kDataGradient) {
      JCO_CUDNN(cudnnRNNBackwardData_v8, launch.handle, layer_.get(), nullptr, y_.get(), at[kY],
                d[kY], x_.get(), d[kX], h_.get(), at[kH], d[kLastH], d[kH], c_.get(), at[kC],
                d[kLastC], d[kC], weight_bytes_, at[kWeights], launch.workspace_bytes,
                launch.workspace, reserve_bytes_, at[kReserve]);
    } else if (pass_ == Pass::kWeightGradient) {
      // cuDNN can only add to the gradient.
      JCO_DRIVER(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(d[kWeights]), 0, weight_bytes_,
                 launch.stream);
      JCO_CUDNN(cudnnRNNBackwardWeights_v8, launch.handle, layer_.get(), CUDNN_WGRAD_MODE_ADD,
                nullptr, x_.get(), at[kX], h_.get(), at[kH], y_.get(), at[kY], weight_bytes_,
                d[kWeights], launch.workspace_bytes, launch.workspace, reserve_bytes_,
                at[kReserve]);
    } else {
      JCO_CUDNN(cudnnRNNForward, launch.handle, layer_.get(), Mode(), nullptr, x_.get(), at[kX],
                y_.get(), at[kY], h_.get(), at[kH], at[kLastH], c_.get(), at[kC], at[kLastC],
                weight_bytes_, at[kWeights], launch.workspace_bytes, launch.workspace,
                reserve_bytes_, at[kReserve]);
    }
  }

 private:
  cudnnForwardMode_t Mode() const {
    return pass_ == Pass::kInference ? CUDNN_FWD_MODE_INFERENCE : CUDNN_FWD_MODE_TRAINING;
  }

  void DescribeLayer(const Json& parameters, ElementType type, cudnnRNNAlgo_t algorithm) {
    const auto cell = Choose<cudnnRNNMode_t>(parameters.at("cell"), {{"gru", CUDNN_GRU},
                                                                     {"lstm", CUDNN_LSTM},
                                                                     {"relu", CUDNN_RNN_RELU},
                                                                     {"tanh", CUDNN_RNN_TANH}});
    const bool tf32 = parameters.at("tf32").get<bool>();
    const cudnnMathType_t math =
        type.bytes == 2 ? CUDNN_TENSOR_OP_MATH : (tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH);
    JCO_CUDNN(cudnnSetRNNDescriptor_v8, layer_.get(), algorithm, cell, CUDNN_RNN_DOUBLE_BIAS,
              CUDNN_UNIDIRECTIONAL, CUDNN_LINEAR_INPUT, type.cudnn,
              type.bytes == 8 ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT, math, sizes_.input,
              sizes_.hidden, sizes_.output, /*numLayers=*/1, /*dropoutDesc=*/nullptr,
              CUDNN_RNN_PADDED_IO_DISABLED);
    if (const Json& clip = parameters.at("clip"); !clip.is_null()) {
      JCO_CUDNN(cudnnRNNSetClip_v9, layer_.get(), CUDNN_RNN_CLIP_MINMAX, -clip.get<double>(),
                clip.get<double>());
    }
  }

  RNNDataDescriptor DescribeSequences(ElementType type, int features) const {
    RNNDataDescriptor descriptor = MakeRNNDataDescriptor();
    const std::vector<int> lengths(sizes_.batch, sizes_.steps);
    JCO_CUDNN(cudnnSetRNNDataDescriptor, descriptor.get(), type.cudnn,
              CUDNN_RNN_DATA_LAYOUT_SEQ_MAJOR_PACKED, sizes_.steps, sizes_.batch, features,
              lengths.data(), nullptr);
    return descriptor;
  }

  TensorDescriptor DescribeState(ElementType type, int64_t features) const {
    return View(type, {1, sizes_.batch, features}).Descriptor();
  }

  void CheckTensor(const View& view, Role role, ElementType type) const {
    if (role == kReserve) {
      view.RequireVector(CUDNN_DATA_UINT8, view.dims[0]);
      if (static_cast<size_t>(view.dims[0]) < reserve_bytes_) {
        throw Unsupported("cuDNN needs a reserve of " + std::to_string(reserve_bytes_) + " bytes");
      }
      return;
    }
    const int64_t batch = sizes_.batch, rows = batch * sizes_.steps;
    const int64_t h = batch * sizes_.output, c = batch * sizes_.hidden;
    const int64_t weights = weight_bytes_ / type.bytes;
    const int64_t elements[] = {rows * sizes_.input, rows * sizes_.output, h, c, h, c, weights};
    view.RequireVector(type.cudnn, elements[role]);
  }

  Sizes sizes_;
  Pass pass_;
  std::vector<Slot> slots_;
  RNNDescriptor layer_ = MakeRNNDescriptor();
  RNNDataDescriptor x_, y_;
  TensorDescriptor h_, c_;
  size_t weight_bytes_, reserve_bytes_;
};

}  // namespace

std::unique_ptr<Plan> PlanRnn(const PlanRequest& request) {
  if (request.parameters.at("persistent").get<bool>()) {
    try {
      return std::make_unique<RnnPlan>(request, CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H);
    } catch (const Unsupported&) {
      // Its limits vary with the GPU. All passes of a layer ask alike, so they agree.
    }
  }
  return std::make_unique<RnnPlan>(request, CUDNN_RNN_ALGO_STANDARD);
}

}  // namespace jax_cudnn_ops
