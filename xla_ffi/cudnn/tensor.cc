// cuDNN's legacy tensor routines, for what the graph API lacks: float64, products and permutations.
#include "cudnn/legacy.h"

namespace jax_cudnn_ops {
namespace {

JCO_DEFINE_DESCRIPTOR(Activation)
JCO_DEFINE_DESCRIPTOR(OpTensor)
JCO_DEFINE_DESCRIPTOR(ReduceTensor)

// Tensors: x, y. Backward: y, dy, x, dx.
class ActivationPlan : public LegacyPlan {
 public:
  ActivationPlan(const PlanRequest& request, bool backward)
      : LegacyPlan(request.tensors, backward ? 4 : 2), backward_(backward) {
    AllowFields(request.parameters, {"mode", "coef", "backward"});
    const auto mode = Choose<cudnnActivationMode_t>(
        request.parameters.at("mode"), {{"clipped_relu", CUDNN_ACTIVATION_CLIPPED_RELU},
                                        {"elu", CUDNN_ACTIVATION_ELU},
                                        {"relu", CUDNN_ACTIVATION_RELU},
                                        {"sigmoid", CUDNN_ACTIVATION_SIGMOID},
                                        {"silu", CUDNN_ACTIVATION_SWISH},
                                        {"tanh", CUDNN_ACTIVATION_TANH}});
    JCO_CUDNN(cudnnSetActivationDescriptor, activation_.get(), mode, CUDNN_PROPAGATE_NAN,
              request.parameters.at("coef").get<double>());
    JCO_CUDNN(cudnnSetActivationDescriptorSwishBeta, activation_.get(), 1.0);
  }

  void Run(const Launch& launch) const override {
    const auto& data = launch.tensors;
    if (backward_) {
      JCO_CUDNN(cudnnActivationBackward, launch.handle, activation_.get(), One(), Tensor(0),
                data[0], Tensor(1), data[1], Tensor(2), data[2], Zero(), Tensor(3), data[3]);
    } else {
      JCO_CUDNN(cudnnActivationForward, launch.handle, activation_.get(), One(), Tensor(0), data[0],
                Zero(), Tensor(1), data[1]);
    }
  }

 private:
  bool backward_;
  ActivationDescriptor activation_ = MakeActivationDescriptor();
};

// Tensors: a, b, result. Only `b` broadcasts.
class OpTensorPlan : public LegacyPlan {
 public:
  explicit OpTensorPlan(const PlanRequest& request) : LegacyPlan(request.tensors, 3) {
    AllowFields(request.parameters, {"mode"});
    const auto mode =
        Choose<cudnnOpTensorOp_t>(request.parameters.at("mode"), {{"add", CUDNN_OP_TENSOR_ADD},
                                                                  {"max", CUDNN_OP_TENSOR_MAX},
                                                                  {"min", CUDNN_OP_TENSOR_MIN},
                                                                  {"mul", CUDNN_OP_TENSOR_MUL},
                                                                  {"sqrt", CUDNN_OP_TENSOR_SQRT}});
    JCO_CUDNN(cudnnSetOpTensorDescriptor, op_.get(), mode, ComputeType(), CUDNN_PROPAGATE_NAN);
  }

  void Run(const Launch& launch) const override {
    const auto& data = launch.tensors;
    JCO_CUDNN(cudnnOpTensor, launch.handle, op_.get(), One(), Tensor(0), data[0], One(), Tensor(1),
              data[1], Zero(), Tensor(2), data[2]);
  }

 private:
  OpTensorDescriptor op_ = MakeOpTensorDescriptor();
};

// Tensors: x, result. The axes of size 1 in the result are reduced.
class ReducePlan : public LegacyPlan {
 public:
  explicit ReducePlan(const PlanRequest& request) : LegacyPlan(request.tensors, 2) {
    AllowFields(request.parameters, {"mode"});
    const auto mode = Choose<cudnnReduceTensorOp_t>(
        request.parameters.at("mode"), {{"abs_max", CUDNN_REDUCE_TENSOR_AMAX},
                                        {"max", CUDNN_REDUCE_TENSOR_MAX},
                                        {"min", CUDNN_REDUCE_TENSOR_MIN},
                                        {"norm1", CUDNN_REDUCE_TENSOR_NORM1},
                                        {"norm2", CUDNN_REDUCE_TENSOR_NORM2},
                                        {"prod", CUDNN_REDUCE_TENSOR_MUL},
                                        {"prod_nonzero", CUDNN_REDUCE_TENSOR_MUL_NO_ZEROS},
                                        {"sum", CUDNN_REDUCE_TENSOR_ADD}});
    JCO_CUDNN(cudnnSetReduceTensorDescriptor, reduction_.get(), mode, ComputeType(),
              CUDNN_PROPAGATE_NAN, CUDNN_REDUCE_TENSOR_NO_INDICES, CUDNN_32BIT_INDICES);
    size_t bytes;
    JCO_CUDNN(cudnnGetReductionWorkspaceSize, request.handle, reduction_.get(), Tensor(0),
              Tensor(1), &bytes);
    request.NeedWorkspace(bytes);
  }

  void Run(const Launch& launch) const override {
    JCO_CUDNN(cudnnReduceTensor, launch.handle, reduction_.get(), nullptr, 0, launch.workspace,
              launch.workspace_bytes, One(), Tensor(0), launch.tensors[0], Zero(), Tensor(1),
              launch.tensors[1]);
  }

 private:
  ReduceTensorDescriptor reduction_ = MakeReduceTensorDescriptor();
};

// Tensors: source, destination, which differ in their strides.
class TransformPlan : public LegacyPlan {
 public:
  explicit TransformPlan(const PlanRequest& request) : LegacyPlan(request.tensors, 2) {
    AllowFields(request.parameters, {});
  }

  void Run(const Launch& launch) const override {
    JCO_CUDNN(cudnnTransformTensor, launch.handle, One(), Tensor(0), launch.tensors[0], Zero(),
              Tensor(1), launch.tensors[1]);
  }
};

// Tensors: the destination, rows of adjacent elements.
class ZeroPlan : public Plan {
 public:
  explicit ZeroPlan(const PlanRequest& request) {
    AllowFields(request.parameters, {});
    Require(request.tensors.size() == 1, "the routine takes one tensor");
    const View& view = request.tensors[0];
    Require(view.dims.size() == 2 && view.strides[1] == 1, "the tensor is rows of elements");
    rows_ = view.dims[0];
    row_bytes_ = view.dims[1] * view.type.bytes;
    pitch_bytes_ = view.strides[0] * view.type.bytes;
  }

  void Run(const Launch& launch) const override {
    JCO_DRIVER(cuMemsetD2D8Async, reinterpret_cast<CUdeviceptr>(launch.tensors[0]), pitch_bytes_, 0,
               row_bytes_, rows_, launch.stream);
  }

 private:
  size_t rows_, row_bytes_, pitch_bytes_;
};

// Tensors: an operand, and the result that is aliased to it. XLA drops the alias when it fuses the
// call with a slice, as it does in a loop.
class CarryPlan : public Plan {
 public:
  explicit CarryPlan(const PlanRequest& request) {
    AllowFields(request.parameters, {});
    Require(request.tensors.size() == 2, "the routine takes two tensors");
    const View& source = request.tensors[0];
    request.tensors[1].RequireVector(source.type.cudnn, source.Span());
    bytes_ = source.Span() * source.type.bytes;
  }

  void Run(const Launch& launch) const override {
    const auto source = reinterpret_cast<CUdeviceptr>(launch.tensors[0]);
    const auto destination = reinterpret_cast<CUdeviceptr>(launch.tensors[1]);
    if (source != destination)
      JCO_DRIVER(cuMemcpyDtoDAsync, destination, source, bytes_, launch.stream);
  }

 private:
  size_t bytes_;
};

}  // namespace

std::unique_ptr<Plan> PlanCarry(const PlanRequest& request) {
  return std::make_unique<CarryPlan>(request);
}

std::unique_ptr<Plan> PlanActivation(const PlanRequest& request) {
  return std::make_unique<ActivationPlan>(request, request.parameters.at("backward").get<bool>());
}

std::unique_ptr<Plan> PlanOpTensor(const PlanRequest& request) {
  return std::make_unique<OpTensorPlan>(request);
}

std::unique_ptr<Plan> PlanReduce(const PlanRequest& request) {
  return std::make_unique<ReducePlan>(request);
}

std::unique_ptr<Plan> PlanTransform(const PlanRequest& request) {
  return std::make_unique<TransformPlan>(request);
}

std::unique_ptr<Plan> PlanZero(const PlanRequest& request) {
  return std::make_unique<ZeroPlan>(request);
}

}  // namespace jax_cudnn_ops
