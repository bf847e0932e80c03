#include "kiln/runtime/array.h"

#include "kiln/base/error.h"
#include "kiln/runtime/cuda/device.h"
#include "kiln/runtime/memory.h"

namespace kiln {

Array::Array(DType dtype, std::span<const int64_t> shape, DLDevice device)
    : dtype_(dtype), shape_(shape.begin(), shape.end()), device_(device) {
  if (!CheckedElementCount(shape)) {
    Invalid("the shape is {}, but a tensor has from 0 to 2^48 - 1 elements", ListToString(shape));
  }
  const size_t bytes = ByteCount(dtype, shape);
  if (device.device_type == kDLCUDA) {
    memory_ = cuda::Device::Get(device.device_id).Allocate(bytes);
  } else {
    memory_ = AllocateHostMemory(bytes);
  }
}

Array Array::To(DLDevice device) const {
  if (device.device_type == device_.device_type && device.device_id == device_.device_id) {
    return *this;
  }
  Array copy(dtype_, shape_, device);
  const DLDevice gpu = device_.device_type == kDLCUDA ? device_ : device;
  cuda::Device::Get(gpu.device_id).Copy(copy.memory_.get(), memory_.get(), bytes().size());
  return copy;
}

Array Array::As(DType dtype) const {
  KILN_CHECK(SizeOf(dtype) == SizeOf(dtype_));
  Array same = *this;
  same.dtype_ = dtype;
  return same;
}

std::vector<Array> RunOnArrays(const Kernel& kernel, std::span<const Array> inputs,
                               std::span<const Number> scalars) {
  const DLDevice device = kernel.target().is_cuda() ? DLDevice{kDLCUDA, 0} : kCpuDevice;
  const auto views_of = [](std::span<const Array> arrays) {
    std::vector<DLTensor> views;
    for (const Array& array : arrays) views.push_back(array.view());
    return views;
  };
  std::vector<Array> placed;
  for (const Array& input : inputs) placed.push_back(input.To(device));
  const std::vector<DLTensor> input_views = views_of(placed);

  Call call(kernel, input_views, scalars);
  std::vector<Array> outputs;
  for (const TensorSpec& spec : kernel.plan().outputs) {
    outputs.emplace_back(spec.dtype, call.output_shape(outputs.size()), device);
  }
  std::move(call).Run(views_of(outputs), {.scalars = scalars});
  kernel.Check();
  for (Array& output : outputs) output = output.To(kCpuDevice);
  return outputs;
}

}  // namespace kiln
