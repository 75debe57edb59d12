#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <optional>

#include "cudnn/errata.h"
#include "handler.h"
#include "nvrtc/compiler.h"
#include "plan/disk_cache.h"
#include "plan/program.h"
#include "plan/tuning.h"

namespace nb = nanobind;

namespace jax_cudnn_ops {
namespace {

nb::dict Stages(bool replayed) {
  const Handler handler = GetHandler(replayed);
  nb::dict stages;
  stages["instantiate"] = nb::capsule(reinterpret_cast<void*>(handler.instantiate));
  stages["initialize"] = nb::capsule(reinterpret_cast<void*>(handler.initialize));
  stages["execute"] = nb::capsule(reinterpret_cast<void*>(handler.execute));
  return stages;
}

nb::dict StateType() {
  const Handler handler = GetHandler(/*replayed=*/false);
  nb::dict type;
  type["type_id"] = nb::capsule(handler.state_id);
  type["type_info"] = nb::capsule(handler.state_info);
  return type;
}

std::optional<std::string> Refusal(const std::string& program, int device) {
  try {
    Program(program).Try(Device::Get(device));
    return std::nullopt;
  } catch (const Unavailable&) {
    throw;
  } catch (const Unsupported& refusal) {
    return refusal.what();
  }
}

size_t WorkspaceNeeded(const std::string& program, int device) {
  try {
    Program(program).Try(Device::Get(device));
  } catch (const ShortOfWorkspace& shortage) {
    return shortage.needed;
  } catch (const Unsupported&) {  // More would not help, and `Refusal` says why.
  }
  return 0;
}

}  // namespace

NB_MODULE(_xla_ffi, module) {
  nb::exception<Unavailable>(module, "Unavailable", PyExc_RuntimeError);
  module.def("stages", Stages, nb::arg("replayed"));
  module.def("state_type", StateType);
  module.def("refusal", Refusal, nb::call_guard<nb::gil_scoped_release>());
  module.def("workspace_needed", WorkspaceNeeded, nb::call_guard<nb::gil_scoped_release>());
  module.def("set_cache_folder", disk_cache::SetFolder);
  module.def("read_cache", disk_cache::Read, nb::call_guard<nb::gil_scoped_release>());
  module.def("write_cache", disk_cache::Write, nb::call_guard<nb::gil_scoped_release>());
  module.def("plans_loaded", PlansLoaded);
  module.def("plans_built", PlansBuilt);
  module.def("plans_timed", PlansTimed);
  module.def("kernels_compiled", KernelsCompiled);
  module.def("is_faulty_convolution_engine", IsFaultyConvolutionEngine);
  module.def("plans_alive", PlansAlive);
  module.def("keep_latest_plans", KeepLatestPlans);
  module.def("replays", Replays);
  module.def("cudnn_path", CudnnPath);
  module.def("cudnn_version", [] { return JCO_CUDNN_SYMBOL(cudnnGetVersion)(); });
  module.def("cuda_version", [] { return JCO_CUDNN_SYMBOL(cudnnGetCudartVersion)(); });
}

}  // namespace jax_cudnn_ops
