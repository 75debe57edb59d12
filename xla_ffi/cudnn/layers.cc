// cuDNN's layer routines that have no graph form, or none in float64. Images are (N, C, *spatial).
#include "cudnn/legacy.h"

namespace jax_cudnn_ops {
namespace {

JCO_DEFINE_DESCRIPTOR(LRN)
JCO_DEFINE_DESCRIPTOR(Pooling)
JCO_DEFINE_DESCRIPTOR(SpatialTransformer)

// A routine with a forward and a backward pass, which take so many tensors.
class LayerPlan : public LegacyPlan {
 protected:
  LayerPlan(const PlanRequest& request, size_t forward, size_t backward)
      : LegacyPlan(request.tensors, IsBackward(request) ? backward : forward),
        backward_(IsBackward(request)) {}

  const bool backward_;

 private:
  static bool IsBackward(const PlanRequest& request) {
    return request.parameters.at("backward").get<bool>();
  }
};

// Tensors: x, y. Backward: dy, dx, and for a maximum y and x before those.
class PoolPlan : public LayerPlan {
 public:
  PoolPlan(const PlanRequest& request, cudnnPoolingMode_t mode)
      : LayerPlan(request, 2, mode == CUDNN_POOLING_MAX_DETERMINISTIC ? 4 : 2) {
    AllowFields(request.parameters, {"backward", "mode", "window", "padding", "strides"});
    const int rank = request.tensors[0].dims.size() - 2;
    const auto per_axis = [&](const char* field, int low) {
      const auto values = Integers(request.parameters.at(field), low, INT32_MAX);
      Require(static_cast<int>(values.size()) == rank, "a window has one entry for each axis");
      return std::vector<int>(values.begin(), values.end());
    };
    JCO_CUDNN(cudnnSetPoolingNdDescriptor, pool_.get(), mode, CUDNN_PROPAGATE_NAN, rank,
              per_axis("window", 1).data(), per_axis("padding", 0).data(),
              per_axis("strides", 1).data());
  }

  void Run(const Launch& launch) const override {
    const auto& data = launch.tensors;
    if (!backward_) {
      JCO_CUDNN(cudnnPoolingForward, launch.handle, pool_.get(), One(), Tensor(0), data[0], Zero(),
                Tensor(1), data[1]);
    } else if (data.size() == 2) {
      JCO_CUDNN(cudnnPoolingBackward, launch.handle, pool_.get(), One(), nullptr, nullptr,
                Tensor(0), data[0], nullptr, nullptr, Zero(), Tensor(1), data[1]);
    } else {
      JCO_CUDNN(cudnnPoolingBackward, launch.handle, pool_.get(), One(), Tensor(0), data[0],
                Tensor(2), data[2], Tensor(1), data[1], Zero(), Tensor(3), data[3]);
    }
  }

 private:
  PoolingDescriptor pool_ = MakePoolingDescriptor();
};

// Over each item. Tensors: x, y. Backward: y, dy, dx.
class SoftmaxPlan : public LayerPlan {
 public:
  explicit SoftmaxPlan(const PlanRequest& request)
      : LayerPlan(request, 2, 3),
        algorithm_(request.parameters.at("log").get<bool>() ? CUDNN_SOFTMAX_LOG
                                                            : CUDNN_SOFTMAX_ACCURATE) {
    AllowFields(request.parameters, {"backward", "log"});
  }

  void Run(const Launch& launch) const override {
    const auto& data = launch.tensors;
    if (backward_) {
      JCO_CUDNN(cudnnSoftmaxBackward, launch.handle, algorithm_, CUDNN_SOFTMAX_MODE_INSTANCE, One(),
                Tensor(0), data[0], Tensor(1), data[1], Zero(), Tensor(2), data[2]);
    } else {
      JCO_CUDNN(cudnnSoftmaxForward, launch.handle, algorithm_, CUDNN_SOFTMAX_MODE_INSTANCE, One(),
                Tensor(0), data[0], Zero(), Tensor(1), data[1]);
    }
  }

 private:
  cudnnSoftmaxAlgorithm_t algorithm_;
};

LRNDescriptor DescribeNeighbourhood(const Json& parameters) {
  AllowFields(parameters, {"backward", "size", "alpha", "beta", "k"});
  LRNDescriptor descriptor = MakeLRNDescriptor();
  JCO_CUDNN(cudnnSetLRNDescriptor, descriptor.get(),
            Integer(parameters.at("size"), CUDNN_LRN_MIN_N, CUDNN_LRN_MAX_N),
            parameters.at("alpha").get<double>(), parameters.at("beta").get<double>(),
            parameters.at("k").get<double>());
  return descriptor;
}

// Tensors: x, y. Backward: y, dy, x, dx.
class LrnPlan : public LayerPlan {
 public:
  explicit LrnPlan(const PlanRequest& request)
      : LayerPlan(request, 2, 4), lrn_(DescribeNeighbourhood(request.parameters)) {}

  void Run(const Launch& launch) const override {
    const auto& data = launch.tensors;
    if (backward_) {
      JCO_CUDNN(cudnnLRNCrossChannelBackward, launch.handle, lrn_.get(),
                CUDNN_LRN_CROSS_CHANNEL_DIM1, One(), Tensor(0), data[0], Tensor(1), data[1],
                Tensor(2), data[2], Zero(), Tensor(3), data[3]);
    } else {
      JCO_CUDNN(cudnnLRNCrossChannelForward, launch.handle, lrn_.get(),
                CUDNN_LRN_CROSS_CHANNEL_DIM1, One(), Tensor(0), data[0], Zero(), Tensor(1),
                data[1]);
    }
  }

 private:
  LRNDescriptor lrn_;
};

// Tensors, all alike: x, means, two of scratch, y. Backward: x, means, dy, scratch, dx, dmeans.
class DivisiveNormPlan : public LayerPlan {
 public:
  explicit DivisiveNormPlan(const PlanRequest& request)
      : LayerPlan(request, 5, 7), lrn_(DescribeNeighbourhood(request.parameters)) {
    for (const View& view : request.tensors) view.RequireLike(request.tensors[0]);
  }

  void Run(const Launch& launch) const override {
    const auto& data = launch.tensors;
    if (backward_) {
      JCO_CUDNN(cudnnDivisiveNormalizationBackward, launch.handle, lrn_.get(),
                CUDNN_DIVNORM_PRECOMPUTED_MEANS, One(), Tensor(0), data[0], data[1], data[2],
                data[3], data[4], Zero(), Tensor(0), data[5], data[6]);
    } else {
      JCO_CUDNN(cudnnDivisiveNormalizationForward, launch.handle, lrn_.get(),
                CUDNN_DIVNORM_PRECOMPUTED_MEANS, One(), Tensor(0), data[0], data[1], data[2],
                data[3], Zero(), Tensor(0), data[4]);
    }
  }

 private:
  LRNDescriptor lrn_;
};

// For results of `dims`, which is (N, C, H, W), and their grid of points.
SpatialTransformerDescriptor DescribeTransformer(const std::vector<int64_t>& dims,
                                                 const View& grid) {
  Require(dims.size() == 4, "an image has four axes");
  grid.RequireLike(View(grid.type, {dims[0], dims[2], dims[3], 2}));
  SpatialTransformerDescriptor descriptor = MakeSpatialTransformerDescriptor();
  JCO_CUDNN(cudnnSetSpatialTransformerNdDescriptor, descriptor.get(), CUDNN_SAMPLER_BILINEAR,
            grid.type.cudnn, 4, std::vector<int>(dims.begin(), dims.end()).data());
  return descriptor;
}

// Tensors: theta (N, 1, 2, 3), grid (N, H, W, 2). Backward: their gradients, the grid's first.
class GridPlan : public LayerPlan {
 public:
  explicit GridPlan(const PlanRequest& request) : LayerPlan(request, 2, 2) {
    AllowFields(request.parameters, {"backward"});
    const View &theta = request.tensors[backward_], &grid = request.tensors[!backward_];
    transformer_ =
        DescribeTransformer({grid.dims.at(0), 1, grid.dims.at(1), grid.dims.at(2)}, grid);
    theta.RequireLike(View(grid.type, {grid.dims[0], 1, 2, 3}));
  }

  void Run(const Launch& launch) const override {
    const auto& data = launch.tensors;
    if (backward_) {
      JCO_CUDNN(cudnnSpatialTfGridGeneratorBackward, launch.handle, transformer_.get(), data[0],
                data[1]);
    } else {
      JCO_CUDNN(cudnnSpatialTfGridGeneratorForward, launch.handle, transformer_.get(), data[0],
                data[1]);
    }
  }

 private:
  SpatialTransformerDescriptor transformer_;
};

// Tensors: x, grid (N, H, W, 2), y. Backward: x, grid, dy, dx, dgrid.
class SamplerPlan : public LayerPlan {
 public:
  explicit SamplerPlan(const PlanRequest& request)
      : LayerPlan(request, 3, 5),
        transformer_(DescribeTransformer(request.tensors[2].dims, request.tensors[1])) {
    AllowFields(request.parameters, {"backward"});
    if (backward_) request.tensors[4].RequireLike(request.tensors[1]);
  }

  void Run(const Launch& launch) const override {
    const auto& data = launch.tensors;
    if (backward_) {
      JCO_CUDNN(cudnnSpatialTfSamplerBackward, launch.handle, transformer_.get(), One(), Tensor(0),
                data[0], Zero(), Tensor(3), data[3], One(), Tensor(2), data[2], data[1], Zero(),
                data[4]);
    } else {
      JCO_CUDNN(cudnnSpatialTfSamplerForward, launch.handle, transformer_.get(), One(), Tensor(0),
                data[0], data[1], Zero(), Tensor(2), data[2]);
    }
  }

 private:
  SpatialTransformerDescriptor transformer_;
};

}  // namespace

std::unique_ptr<Plan> PlanDivisiveNorm(const PlanRequest& request) {
  return std::make_unique<DivisiveNormPlan>(request);
}

std::unique_ptr<Plan> PlanGrid(const PlanRequest& request) {
  return std::make_unique<GridPlan>(request);
}

std::unique_ptr<Plan> PlanLrn(const PlanRequest& request) {
  return std::make_unique<LrnPlan>(request);
}

std::unique_ptr<Plan> PlanPool(const PlanRequest& request) {
  const auto mode = Choose<cudnnPoolingMode_t>(
      request.parameters.at("mode"), {{"average", CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING},
                                      {"max", CUDNN_POOLING_MAX_DETERMINISTIC}});
  return std::make_unique<PoolPlan>(request, mode);
}

std::unique_ptr<Plan> PlanSampler(const PlanRequest& request) {
  return std::make_unique<SamplerPlan>(request);
}

std::unique_ptr<Plan> PlanSoftmax(const PlanRequest& request) {
  return std::make_unique<SoftmaxPlan>(request);
}

}  // namespace jax_cudnn_ops
