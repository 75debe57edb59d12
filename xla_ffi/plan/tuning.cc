#include "plan/tuning.h"

#include <algorithm>
#include <charconv>
#include <unordered_map>

#include "plan/disk_cache.h"
#include "plan/trial.h"

namespace jax_cudnn_ops {
namespace {

// The end of cuDNN's list can be a thousand times slower than its top. So no more candidates enter
// once the GPU has spent these milliseconds, and so many times the best.
constexpr float kLeastPatience = 50, kPatience = 200;
constexpr float kContending = 1.25;  // Times the best, to go on to the rounds.
constexpr int kRounds = 3, kCallsPerRound = 3;
constexpr double kTolerance = 0.05;  // Well above what rounding does, even to eight bits.

std::mutex mutex;
// By the hash of the key, since a kernel's holds its source.
auto& outcomes = *new std::unordered_map<size_t, int64_t>;
int64_t timed = 0;

// A part of a GPU has the name of the whole, but fewer multiprocessors.
Json DescribeGpu() {
  CUdevice device;
  char name[256];
  int multiprocessors;
  JCO_DRIVER(cuCtxGetDevice, &device);
  JCO_DRIVER(cuDeviceGetName, name, sizeof(name), device);
  JCO_DRIVER(cuDeviceGetAttribute, &multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
             device);
  return {name, ComputeCapability(), multiprocessors};
}

// Other threads can hold up a launch but never hasten it, so a candidate's best time counts.
std::optional<int64_t> Fastest(const Trial& trial, const std::vector<int64_t>& candidates,
                               const Tuning::Enqueue& enqueue,
                               const std::optional<Sample>& expected) {
  const auto time = [&](int64_t candidate, int calls) {
    return trial.Milliseconds(calls, [&] {
      if (!enqueue(candidate, trial.launch())) throw std::runtime_error("a plan ran only once");
    });
  };
  const auto works = [&](int64_t candidate) {
    const auto launch = [&] { return enqueue(candidate, trial.launch()); };
    if (!expected) return launch();
    const std::optional<Sample> result = trial.Result(launch);
    return result && result->Error(*expected) <= kTolerance;
  };
  std::vector<std::pair<float, int64_t>> times;
  float spent = 0, best = INFINITY;
  for (const int64_t candidate : candidates) {
    if (spent > kLeastPatience + kPatience * best) break;
    if (!works(candidate)) continue;  // The first launch also loads the kernel.
    float least = time(candidate, 1);
    if (least < 4 * best) least = std::min(least, time(candidate, 1));
    spent += 2 * least;
    best = std::min(best, least);
    times.emplace_back(least, candidate);
  }
  const auto is_out = [&](const auto& entry) { return entry.first > kContending * best; };
  times.erase(std::remove_if(times.begin(), times.end(), is_out), times.end());
  for (int round = 0; round < kRounds && times.size() > 1; ++round) {
    for (auto& [least, candidate] : times) {
      const float now = time(candidate, kCallsPerRound);
      least = round ? std::min(least, now) : now;
    }
  }
  if (times.empty()) return std::nullopt;
  return std::min_element(times.begin(), times.end())->second;
}

}  // namespace

std::string ProblemKey(const PlanRequest& request, const Json& versions) {
  Json key = {DescribeGpu(), versions, request.parameters, request.workspace_bytes};
  for (const View& view : request.tensors) {
    key.push_back({static_cast<int>(view.type.xla), view.dims, view.strides, view.alignment});
  }
  return key.dump();
}

Tuning::Tuning(const PlanRequest& request, const std::string& problem)
    : request_(request), key_("fastest " + problem) {}

std::optional<int64_t> Tuning::Remembered() const {
  {
    const std::lock_guard lock(mutex);
    const auto known = outcomes.find(std::hash<std::string>()(key_));
    if (known != outcomes.end()) return known->second;
  }
  const std::string text = disk_cache::Read(key_).value_or("");
  int64_t candidate;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), candidate);
  return parsed.ec == std::errc() ? std::optional(candidate) : std::nullopt;
}

std::optional<int64_t> Tuning::Race(const std::vector<int64_t>& candidates, const Enqueue& enqueue,
                                    std::optional<int64_t> witness) const {
  std::optional<Trial> trial;
  try {
    trial.emplace(request_);
  } catch (const Unsupported&) {
    return std::nullopt;
  }
  witness ? trial->FillWithNoise() : trial->Fill(0x3c3c3c3c);
  std::optional<Sample> expected;
  if (witness) expected = trial->Result([&] { return enqueue(*witness, trial->launch()); });
  const std::optional<int64_t> fastest = Fastest(*trial, candidates, enqueue, expected);
  trial.reset();
  if (fastest) {
    disk_cache::Write(key_, std::to_string(*fastest));
    const std::lock_guard lock(mutex);
    outcomes[std::hash<std::string>()(key_)] = *fastest;
    ++timed;
  }
  return fastest;
}

int64_t PlansTimed() {
  const std::lock_guard lock(mutex);
  return timed;
}

}  // namespace jax_cudnn_ops
