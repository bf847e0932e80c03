#include "gpu_array.h"

#include <nanobind/ndarray.h>

#include <vector>

#include "kiln/base/error.h"

namespace kiln::python {

GpuArray::~GpuArray() {
  if (!array_) return;
  const nb::gil_scoped_release unlocked;  // Freeing may wait for the GPU.
  array_.reset();
}

DLTensor GpuArray::ViewOn(std::optional<cuda::Stream> stream) const {
  const std::shared_ptr<cuda::Event> event = written.lock();
  if (event && stream) event->Precede(*stream);
  DLTensor view = array_->view();
  view.dtype = dtype_;
  return view;
}

nb::object ToDLPackObject(const DLTensor& view, nb::handle owner) {
  const std::vector<size_t> shape(view.shape, view.shape + view.ndim);
  return nb::cast(nb::ndarray<nb::array_api>(view.data, shape.size(), shape.data(), owner, nullptr,
                                             {view.dtype.code, view.dtype.bits, view.dtype.lanes},
                                             view.device.device_type, view.device.device_id));
}

cuda::Stream ToStream(nb::handle stream) {
  uintptr_t handle = 0;
  if (!nb::try_cast(stream, handle)) {
    Invalid("stream= takes a CUDA stream's handle as an int, not {}",
            nb::inst_name(stream).c_str());
  }
  return reinterpret_cast<cuda::Stream>(handle);
}

void BindGpuArray(nb::module_& module) {
  const auto to_capsule = [](nb::pointer_and_handle<GpuArray> self, const nb::kwargs& options) {
    // In DLPack, None is the legacy default stream, and -1 asks for no ordering.
    const nb::object stream = options.attr("get")("stream");
    std::optional<cuda::Stream> consumer;
    if (!stream.equal(nb::int_(-1))) consumer = stream.is_none() ? nullptr : ToStream(stream);
    return ToDLPackObject(self.p->ViewOn(consumer), self.h).attr("__dlpack__")(**options);
  };
  nb::class_<GpuArray>(module, "GpuArray")
      .def("__dlpack__", to_capsule)
      .def("__dlpack_device__", [](const GpuArray& self) {
        return nb::make_tuple(static_cast<int>(kDLCUDA), self.array_->device().device_id);
      });
  nb::class_<cuda::Event>(module, "Event")
      .def("wait", &cuda::Event::Wait, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace kiln::python
