// A call's attributes hold the artifact itself, so an executable that JAX has cached on disk runs
// in any process. Its last result is the scratch, which so comes from XLA's memory.

#include "xla_handler.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/base/rounding.h"
#include "kiln/runtime/artifact.h"
#include "kiln/runtime/executor.h"
#include "kiln/runtime/kernel.h"
#include "xla_abi.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

// XLA's code for each DType.
constexpr std::array<int, kTensorDTypeCount> kXlaDTypes = {12, 11, 10, 16, 20, 19, 2,  3,
                                                           4,  5,  6,  7,  8,  9,  15, 18};
constexpr int kXlaBool = 1;

DLTensor ViewOf(const xla::Buffer& buffer, DLDevice device) {
  const auto* found = std::ranges::find(kXlaDTypes, buffer.dtype);
  if (found == kXlaDTypes.end() && buffer.dtype != kXlaBool) {
    Invalid("an array has a dtype that kiln lacks");
  }
  const DType dtype =
      buffer.dtype == kXlaBool ? kU8 : static_cast<DType>(found - kXlaDTypes.begin());
  return DenseTensor(buffer.data, dtype, {buffer.shape, static_cast<size_t>(buffer.rank)}, device);
}

std::vector<DLTensor> ViewsOf(const xla::Buffers& list, DLDevice device) {
  std::vector<DLTensor> views;
  views.reserve(list.count);
  for (int64_t i = 0; i < list.count; ++i) views.push_back(ViewOf(*list.buffers[i], device));
  return views;
}

std::string_view ViewOf(const xla::String& text) { return {text.data, text.size}; }

std::string_view Attribute(const xla::Attributes& attributes, std::string_view name) {
  for (int64_t i = 0; i < attributes.count; ++i) {
    if (attributes.kinds[i] != xla::kStringAttribute || ViewOf(*attributes.names[i]) != name)
      continue;
    return ViewOf(*static_cast<const xla::String*>(attributes.values[i]));
  }
  Invalid("the call lacks the attribute {}", name);
}

// Each number is followed by a space.
std::vector<Number> ParseScalars(std::string_view text) {
  std::vector<Number> scalars;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find(' '));
    const std::optional<Number> number = ParseNumber(word);
    if (!number) Invalid("scalar {} is {}, not a real number", scalars.size(), Quote(word));
    scalars.push_back(*number);
    text.remove_prefix(std::min(text.size(), word.size() + 1));
  }
  return scalars;
}

// Kernels stay loaded, since XLA does not say when an executable that calls one is freed.
const Kernel& KernelOf(const xla::Attributes& attributes) {
  static auto& mutex = *new std::mutex;
  static auto& kernels = *new std::map<std::string, std::unique_ptr<Kernel>, std::less<>>;
  const std::string_view digest = Attribute(attributes, "digest");
  {
    const std::scoped_lock lock(mutex);
    if (const auto found = kernels.find(digest); found != kernels.end()) return *found->second;
  }
  // Loading may wait for a GPU, so other calls must not wait for it.
  auto kernel = std::make_unique<Kernel>(Attribute(attributes, "artifact"));
  const std::scoped_lock lock(mutex);
  return *kernels.try_emplace(std::string(digest), std::move(kernel)).first->second;
}

void Run(const xla::CallFrame& frame, DLDevice device, void* stream) {
  const std::vector<DLTensor> inputs = ViewsOf(frame.arguments, device);
  std::vector<DLTensor> outputs = ViewsOf(frame.results, device);
  if (outputs.empty() || outputs.back().ndim != 1) Invalid("the call has no scratch");
  const auto begin = reinterpret_cast<uintptr_t>(outputs.back().data);
  const uintptr_t end = begin + outputs.back().shape[0];
  const uintptr_t aligned = std::min<uintptr_t>(RoundUp(begin, kScratchAlignment), end);
  outputs.pop_back();
  const std::vector<Number> scalars = ParseScalars(Attribute(frame.attributes, "scalars"));
  KernelOf(frame.attributes)
      .Launch(inputs, outputs,
              {.scalars = scalars,
               .stream = stream,
               .scratch = {reinterpret_cast<std::byte*>(aligned), end - aligned}});
}

template <DLDeviceType Platform>
xla::Error* Handle(xla::CallFrame* frame) noexcept {
  if (const xla::Extension* extension = frame->header.extension;
      extension != nullptr && extension->kind == xla::kMetadataExtension) {
    extension->metadata->version = {};
    extension->metadata->traits = 0;
    return nullptr;
  }
  xla::GetStream stream{.context = frame->context};
  xla::GetDevice device{.context = frame->context};
  if (Platform == kDLCUDA) {
    if (xla::Error* error = frame->api->get_stream(&stream)) return error;
    if (xla::Error* error = frame->api->get_device(&device)) return error;
  }
  const auto fail = [&](xla::Status status, const char* why) {
    const std::string message = Format("kiln: {}", why);
    xla::CreateError error{.message = message.c_str(), .status = status};
    return frame->api->create_error(&error);
  };
  try {
    Run(*frame, {Platform, device.ordinal}, stream.stream);
    return nullptr;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kFault) return fail(xla::kOutOfRange, error.what());
    return fail(error.code() == ErrorCode::kInvalid ? xla::kInvalidArgument : xla::kInternal,
                error.what());
  } catch (const std::exception& error) {
    return fail(xla::kInternal, error.what());
  }
}

// The size of the last result. It checks the shapes and the scalars, as a launch does.
size_t ScratchBytes(const nb::bytes& artifact, const std::vector<std::vector<int64_t>>& shapes,
                    const char* scalars) {
  Artifact parsed = ParseArtifact({artifact.c_str(), artifact.size()});
  const Kernel unloaded(parsed.target, std::move(parsed.plan), nullptr, {});
  KILN_CHECK(shapes.size() == unloaded.plan().inputs.size());
  std::vector<DLTensor> inputs;
  inputs.reserve(shapes.size());
  for (const TensorSpec& input : unloaded.plan().inputs) {
    inputs.push_back(DenseTensor(nullptr, input.dtype, shapes[inputs.size()]));
  }
  const size_t bytes = Call(unloaded, inputs, ParseScalars(scalars)).scratch_bytes();
  return bytes == 0 ? 0 : bytes + kScratchAlignment - 1;
}

}  // namespace

void BindXlaHandlers(nb::module_& module) {
  module.attr("XLA_HOST_HANDLER") = nb::capsule(reinterpret_cast<void*>(Handle<kDLCPU>));
  module.attr("XLA_CUDA_HANDLER") = nb::capsule(reinterpret_cast<void*>(Handle<kDLCUDA>));
  module.def("xla_scratch_bytes", ScratchBytes);
}

}  // namespace kiln::python
