#include "handler.h"

#include <algorithm>

#include "plan/program.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cudnn_ops {
namespace {

namespace ffi = xla::ffi;

// One call site of one executable, which thereby owns its plans.
struct CallSite {
  explicit CallSite(std::string_view text) : program(text) {}

  static inline ffi::TypeId id = {};
  Program program;
};

template <typename Body>
ffi::Error CatchErrors(Body body) noexcept {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    std::string message = std::string("jax_cudnn_ops: ") + error.what();
    // It may quote a damaged program, and Python takes only valid UTF-8.
    std::replace_if(message.begin(), message.end(), [](unsigned char c) { return c > 127; }, '?');
    return ffi::Error::Internal(std::move(message));
  } catch (...) {
    return ffi::Error::Internal("jax_cudnn_ops: unknown exception");
  }
}

template <typename T>
T Unwrap(ffi::ErrorOr<T> value) {
  if (value.has_error()) throw std::invalid_argument(value.error().message());
  return *value;
}

Buffer Describe(const ffi::AnyBuffer& buffer) {
  Require(buffer.dimensions().size() > 0, "a buffer lacks the axis of groups");
  return {static_cast<char*>(buffer.untyped_data()),
          static_cast<XLA_FFI_DataType>(buffer.element_type()), buffer.dimensions()[0],
          static_cast<int64_t>(buffer.element_count())};
}

std::vector<Buffer> Describe(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<Buffer> buffers;
  for (size_t i = 0; i < operands.size(); ++i) {
    buffers.push_back(Describe(Unwrap(operands.get<ffi::AnyBuffer>(i))));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    buffers.push_back(Describe(*Unwrap(results.get<ffi::AnyBuffer>(i))));
  }
  return buffers;
}

// As zlib's.
uint32_t Crc32(std::string_view text) {
  uint32_t crc = ~0u;
  for (const unsigned char byte : text) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc;
}

// A damaged number or kernel would still parse, so only the checksum can tell.
std::string_view ReadProgram(const ffi::Dictionary& attributes) {
  for (const std::string_view name : attributes) {
    if (name != "program" && name != "checksum") {
      throw std::invalid_argument("unknown attribute " + std::string(name));
    }
  }
  const auto program = Unwrap(attributes.get<std::string_view>("program"));
  Require(!attributes.contains("checksum") ||
              Unwrap(attributes.get<uint32_t>("checksum")) == Crc32(program),
          "it does not match its checksum");
  return program;
}

ffi::ErrorOr<std::unique_ptr<CallSite>> Instantiate(ffi::RemainingArgs, ffi::RemainingRets,
                                                    ffi::Dictionary attributes) {
  std::unique_ptr<CallSite> site;
  const ffi::Error error =
      CatchErrors([&] { site = std::make_unique<CallSite>(ReadProgram(attributes)); });
  if (error.failure()) return ffi::Unexpected(error);
  return site;
}

// Runs before every execution and outside stream capture, so handles and plans are made here.
template <bool replayed>
ffi::Error Initialize(int32_t ordinal, CallSite* site, ffi::RemainingArgs operands,
                      ffi::RemainingRets results) {
  return CatchErrors([&] {
    Device& device = Device::Get(ordinal);
    try {
      site->program.Prepare(device);
      if (replayed) site->program.PrepareReplay(device, Describe(operands, results));
    } catch (const Unavailable&) {
      throw;
    } catch (const Unsupported& refusal) {
      const ContextScope scope(device.context);
      const int capability = ComputeCapability();
      throw Unsupported(std::string("this GPU cannot run the program: ") + refusal.what() +
                        ". If it was exported for another GPU, export it under "
                        "jco.options(compute_capability=(" +
                        std::to_string(capability / 10) + ", " + std::to_string(capability % 10) +
                        ")).");
    }
  });
}

template <auto run>
ffi::Error Execute(int32_t device, CUstream stream, CallSite* site, ffi::RemainingArgs operands,
                   ffi::RemainingRets results) {
  return CatchErrors(
      [&] { (site->program.*run)(Device::Get(device), stream, Describe(operands, results)); });
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate,
                       ffi::Ffi::BindInstantiate().RemainingArgs().RemainingRets().Attrs());

auto BindInitialize() {
  return ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
      .Ctx<ffi::DeviceOrdinal>()
      .Ctx<ffi::State<CallSite>>()
      .RemainingArgs()
      .RemainingRets();
}

auto BindExecute() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::DeviceOrdinal>()
      .Ctx<ffi::PlatformStream<CUstream>>()
      .Ctx<ffi::State<CallSite>>()
      .RemainingArgs()
      .RemainingRets();
}

XLA_FFI_DEFINE_HANDLER(kInitialize, Initialize<false>, BindInitialize());
XLA_FFI_DEFINE_HANDLER(kExecute, Execute<&Program::Run>, BindExecute(),
                       {ffi::Traits::kCmdBufferCompatible});

// XLA captures only runs of several ops, so this one makes its own graphs.
XLA_FFI_DEFINE_HANDLER(kInitializeReplayed, Initialize<true>, BindInitialize());
XLA_FFI_DEFINE_HANDLER(kExecuteReplayed, Execute<&Program::RunReplayed>, BindExecute());

constexpr XLA_FFI_TypeInfo kStateInfo = ffi::MakeTypeInfo<CallSite>();

}  // namespace

Handler GetHandler(bool replayed) {
  return {kInstantiate, replayed ? kInitializeReplayed : kInitialize,
          replayed ? kExecuteReplayed : kExecute, &CallSite::id, &kStateInfo};
}

}  // namespace jax_cudnn_ops
