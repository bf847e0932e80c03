#include "gpu_launch.h"

#include <nanobind/stl/shared_ptr.h>

#include <memory>
#include <utility>

#include "gpu_array.h"

namespace kiln::python {
namespace {

// Returns an event if foreign arrays are still in use.
std::shared_ptr<cuda::Event> Enqueue(const GpuLaunch& launch, Call&& call, LaunchOptions options,
                                     Loans& loans) {
  const auto& [kernel, results, outputs, gpu, has_torch, has_foreign, names_stream] = launch;
  const cuda::Stream current = has_torch ? TorchStream(gpu) : nullptr;
  const cuda::Stream stream =
      names_stream || has_foreign ? loans.stream.value_or(nullptr) : current;
  options.stream = stream;
  if (has_torch && stream == current) options.allocator = TorchAllocator(gpu, loans);

  const nb::gil_scoped_release unlocked;  // Any launch waits if the stream is full.
  if (stream == current && !has_foreign) {
    std::move(call).Run(outputs, options);
    return nullptr;
  }
  const cuda::Device& device = cuda::Device::Get(gpu.device_id);
  const cuda::ContextScope scope(device, stream);
  // PyTorch writes, reads and reuses its memory in the order of its own stream, so the launch
  // branches from that and joins it again. A capture that PyTorch is no part of cannot.
  const bool branches =
      has_torch && stream != current && (!cuda::IsCapturing(stream) || cuda::IsCapturing(current));
  if (branches) cuda::Event(device, current).Precede(stream);
  std::move(call).Run(outputs, options);
  if (branches) cuda::Event(device, stream).Precede(current);

  if (!has_foreign || cuda::IsCapturing(stream)) return nullptr;
  if (names_stream) return std::make_shared<cuda::Event>(device, stream);
  cuda::WaitFor(device, stream);
  kernel.Poll();
  return nullptr;
}

// Until `event`, the borrowed arrays stay alive and whoever takes a result must wait.
void HoldUntil(const std::shared_ptr<cuda::Event>& event, const nb::tuple& results,
               const Loans& loans) {
  for (const nb::handle array : results) {
    if (nb::isinstance<GpuArray>(array)) nb::inst_ptr<GpuArray>(array)->written = event;
  }
  nb::list borrowed;
  for (const nb::object& object : loans.objects()) borrowed.append(object);
  nb::module_::import_("kiln._foreign").attr("hold")(event, borrowed);
}

}  // namespace

void RunOnGpu(const GpuLaunch& launch, Call&& call, const LaunchOptions& options, Loans& loans) {
  if (const auto event = Enqueue(launch, std::move(call), options, loans)) {
    HoldUntil(event, launch.results, loans);
  }
}

}  // namespace kiln::python
