// Connectionist temporal classification. cuDNN trusts labels and lengths: the caller cleans them.
#include "plan/plan.h"

namespace jax_cudnn_ops {
namespace {

JCO_DEFINE_DESCRIPTOR(CTCLoss)

// Tensors: logits (frames, batch, symbols), the labels end to end, their lengths, the numbers of
// frames; the losses, and the gradient of the logits.
class CtcPlan : public Plan {
 public:
  explicit CtcPlan(const PlanRequest& request) {
    AllowFields(request.parameters, {"longest_label", "deterministic"});
    const Views& views = request.tensors;
    Require(views.size() == 6, "the routine takes six tensors");
    const View &logits = views[0], &gradient = views[5];
    Require(logits.dims.size() == 3 && logits.type.cudnn == CUDNN_DATA_FLOAT,
            "the logits have three axes of float32");
    gradient.RequireLike(logits);
    const int64_t batch = logits.dims[1];
    const int longest = Integer(request.parameters.at("longest_label"), 1, 2047);
    views[1].RequireVector(CUDNN_DATA_INT32, batch * longest);
    views[2].RequireVector(CUDNN_DATA_INT32, batch);
    views[3].RequireVector(CUDNN_DATA_INT32, batch);
    views[4].RequireVector(CUDNN_DATA_FLOAT, batch);

    logits_ = logits.Descriptor();
    algorithm_ = request.parameters.at("deterministic").get<bool>()
                     ? CUDNN_CTC_LOSS_ALGO_DETERMINISTIC
                     : CUDNN_CTC_LOSS_ALGO_NON_DETERMINISTIC;
    JCO_CUDNN(cudnnSetCTCLossDescriptor_v9, loss_.get(), CUDNN_DATA_FLOAT,
              CUDNN_LOSS_NORMALIZATION_SOFTMAX, CUDNN_CTC_ZERO_OOB_GRADIENTS, longest);
    size_t bytes;
    JCO_CUDNN(cudnnGetCTCLossWorkspaceSize_v8, request.handle, algorithm_, loss_.get(),
              logits_.get(), logits_.get(), &bytes);
    request.NeedWorkspace(bytes);
  }

  void Run(const Launch& launch) const override {
    const auto& data = launch.tensors;
    JCO_CUDNN(cudnnCTCLoss_v8, launch.handle, algorithm_, loss_.get(), logits_.get(), data[0],
              static_cast<const int*>(data[1]), static_cast<const int*>(data[2]),
              static_cast<const int*>(data[3]), data[4], logits_.get(), data[5],
              launch.workspace_bytes, launch.workspace);
  }

 private:
  cudnnCTCLossAlgo_t algorithm_;
  CTCLossDescriptor loss_ = MakeCTCLossDescriptor();
  TensorDescriptor logits_;
};

}  // namespace

std::unique_ptr<Plan> PlanCtc(const PlanRequest& request) {
  return std::make_unique<CtcPlan>(request);
}

}  // namespace jax_cudnn_ops
