#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>

#include "kiln/runtime/array.h"
#include "kiln/runtime/cuda/context.h"

namespace kiln::python {

namespace nb = nanobind;

// An array of kiln's own on a GPU. Whoever takes it through DLPack waits for the kernel that
// writes it.
class GpuArray {
 public:
  // `dtype` is the array's own, or bool for a u8.
  GpuArray(std::unique_ptr<Array> array, DLDataType dtype)
      : array_(std::move(array)), dtype_(dtype) {}
  GpuArray(GpuArray&&) = default;
  ~GpuArray();

  // Makes the stream, if there is one, wait until the array is written.
  DLTensor ViewOn(std::optional<cuda::Stream> stream) const;

  // Its owner lets it go once it is done.
  std::weak_ptr<cuda::Event> written;

 private:
  friend void BindGpuArray(nb::module_& module);

  std::unique_ptr<Array> array_;
  DLDataType dtype_;
};

// An object with __dlpack__ for a row-major view, which keeps `owner` alive.
nb::object ToDLPackObject(const DLTensor& view, nb::handle owner);

// Reads a stream's handle.
cuda::Stream ToStream(nb::handle stream);

void BindGpuArray(nb::module_& module);

}  // namespace kiln::python
