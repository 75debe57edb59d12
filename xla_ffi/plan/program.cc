#include "plan/program.h"

namespace jax_cudnn_ops {
namespace {

Json Parse(std::string_view text) {
  // Copying and printing JSON recurse, so deep nesting would overflow the stack.
  return Json::parse(text, [](int depth, Json::parse_event_t, Json&) {
    Require(depth < 16, "nested too deeply");
    return true;
  });
}

}  // namespace

Program::Program(std::string_view text) {
  const Json program = Parse(text);
  AllowFields(program, {"buffers", "steps"});
  for (const Json& buffer : List(program.at("buffers"))) {
    AllowFields(buffer, {"dtype", "elements"});
    buffers_.push_back(
        {ElementType::Parse(buffer.at("dtype")), Integer(buffer.at("elements"), 0, kMaxElements)});
  }
  Require(!buffers_.empty() && buffers_.back().element.bytes == 1,
          "the last buffer is the workspace");
  for (const Json& step : List(program.at("steps"))) steps_.push_back(ParseStep(step));
  Require(!steps_.empty(), "there is no step");
  for (const Step& step : steps_) uses_cudnn_ |= UsesCudnn(step.plan.at("routine"));
}

Program::Step Program::ParseStep(const Json& step) const {
  AllowFields(step, {"plan", "bindings"});
  const Json& plan = step.at("plan");
  AllowFields(plan, {"routine", "tensors", "parameters"});
  FindPlanner(plan.at("routine"));
  const Views views = ParseViews(plan.at("tensors"));
  const Json& places = List(step.at("bindings"));
  Require(places.size() == views.size(), "each tensor has one binding");

  std::vector<Binding> bindings;
  for (size_t i = 0; i < views.size(); ++i) {
    AllowFields(places[i], {"buffer", "offset"});
    const size_t index = Integer(places[i].at("buffer"), 0, buffers_.size() - 1);
    const int64_t offset = Integer(places[i].at("offset"), 0, kMaxElements);
    const BufferType& buffer = buffers_[index];
    Require(views[i].type.xla == buffer.element.xla, "a tensor has the dtype of its buffer");
    Require(views[i].type.is_for_cudnn || !UsesCudnn(plan.at("routine")),
            "a tensor has a dtype that cuDNN lacks");
    Require(offset + views[i].Span() <= buffer.elements, "a tensor lies inside its buffer");
    bindings.push_back({index, offset * buffer.element.bytes, views[i].alignment});
  }
  return {plan, std::move(bindings)};
}

void Program::CheckBuffers(const std::vector<Buffer>& buffers) const {
  Require(buffers.size() == buffers_.size(), "the call has another number of buffers");
  for (size_t i = 0; i < buffers.size(); ++i) {
    Require(buffers[i].dtype == buffers_[i].element.xla, "a buffer has another dtype");
    Require(buffers[i].groups == buffers[0].groups, "the buffers differ in their groups");
    Require(buffers[i].elements == buffers[i].groups * buffers_[i].elements,
            "a buffer has another size");
  }
}

Program::Plans Program::GetPlans(Device& device, Purpose purpose) const {
  Plans plans;
  for (const Step& step : steps_) {
    plans.push_back(GetPlan(device, step.plan, WorkspaceBytes(), purpose));
  }
  return plans;
}

Program::Prepared& Program::PreparedFor(Device& device) {
  {
    const std::lock_guard lock(mutex_);
    const auto entry = prepared_.find(device.ordinal);
    if (entry != prepared_.end()) return entry->second;
  }
  Plans plans = GetPlans(device, Purpose::kExecution);
  if (uses_cudnn_) device.launching.Acquire();  // Creates the handle.
  const std::lock_guard lock(mutex_);
  return prepared_.emplace(device.ordinal, Prepared{std::move(plans), {}}).first->second;
}

void Program::Try(Device& device) const { GetPlans(device, Purpose::kQuestion); }

void Program::Prepare(Device& device) { PreparedFor(device); }

void Program::PrepareReplay(Device& device, const std::vector<Buffer>& buffers) {
  Prepared& prepared = PreparedFor(device);
  const Handle::Lease handle = device.launching.Acquire();
  const ContextScope scope(device.context);
  prepared.replay.Prepare(device.launching.own_stream(), buffers,
                          Enqueuer(prepared.plans, handle.get()));
}

Replay::Enqueue Program::Enqueuer(const Plans& plans, cudnnHandle_t handle) const {
  return
      [this, &plans, handle](CUstream stream, const std::vector<Buffer>& buffers, int64_t group) {
        JCO_CUDNN(cudnnSetStream, handle, stream);
        RunGroups(plans, handle, stream, buffers, group, 1);
      };
}

void Program::RunGroups(const Plans& plans, cudnnHandle_t handle, CUstream stream,
                        const std::vector<Buffer>& buffers, int64_t first, int64_t count) const {
  const auto stride = [&](size_t buffer) {
    return buffers_[buffer].elements * buffers_[buffer].element.bytes;
  };
  const auto start = [&](size_t buffer) { return buffers[buffer].data + first * stride(buffer); };
  for (size_t i = 0; i < steps_.size(); ++i) {
    Launch launch{handle, stream, {}, start(buffers.size() - 1), WorkspaceBytes()};
    Groups groups{count, {}};
    for (const Binding& binding : steps_[i].bindings) {
      char* data = start(binding.buffer) + binding.byte_offset;
      Require(reinterpret_cast<uintptr_t>(data) % binding.alignment == 0 &&
                  (count < 2 || stride(binding.buffer) % binding.alignment == 0),
              "a tensor is less aligned than it claims");
      launch.tensors.push_back(data);
      groups.byte_strides.push_back(stride(binding.buffer));
    }
    plans[i]->RunGroups(std::move(launch), groups);
  }
}

void Program::Run(Device& device, CUstream stream, const std::vector<Buffer>& buffers) {
  CheckBuffers(buffers);
  const Plans& plans = PreparedFor(device).plans;
  if (!uses_cudnn_) return RunGroups(plans, nullptr, stream, buffers, 0, buffers[0].groups);
  const Handle::Lease handle = device.launching.Acquire();
  JCO_CUDNN(cudnnSetStream, handle.get(), stream);
  RunGroups(plans, handle.get(), stream, buffers, 0, buffers[0].groups);
  // Setting a stream records the handle's event on it. Left in a capture that this thread is about
  // to end, the event would crash the driver when another thread next sets a stream.
  CUstreamCaptureStatus capture;
  JCO_DRIVER(cuStreamIsCapturing, stream, &capture);
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    JCO_CUDNN(cudnnSetStream, handle.get(), device.launching.own_stream());
  }
}

void Program::RunReplayed(Device& device, CUstream stream, const std::vector<Buffer>& buffers) {
  CheckBuffers(buffers);
  Prepared& prepared = PreparedFor(device);
  const Handle::Lease handle = device.launching.Acquire();
  prepared.replay.Run(stream, buffers, Enqueuer(prepared.plans, handle.get()));
}

}  // namespace jax_cudnn_ops
