#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kiln/runtime/kernel.h"

namespace kiln {

// A row-major tensor with its memory, for programs that have no tensor library. Copies share the
// memory.
class Array {
 public:
  // Its contents start undefined.
  Array(DType dtype, std::span<const int64_t> shape, DLDevice device = kCpuDevice);

  DType dtype() const { return dtype_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  DLDevice device() const { return device_; }
  std::span<std::byte> bytes() const { return {memory_.get(), ByteCount(dtype_, shape_)}; }
  template <typename T>
  std::span<T> elements() const {
    return {reinterpret_cast<T*>(memory_.get()), bytes().size() / sizeof(T)};
  }
  // Valid while this object is.
  DLTensor view() const { return DenseTensor(memory_.get(), dtype_, shape_, device_); }

  // This array if it is on `device`; otherwise a copy, made on the default stream.
  Array To(DLDevice device) const;
  // The same bits as another dtype of the same size.
  Array As(DType dtype) const;

 private:
  DType dtype_;
  std::vector<int64_t> shape_;
  DLDevice device_;
  std::shared_ptr<std::byte> memory_;
};

// Runs a kernel on host arrays and waits for its results. A CUDA kernel gets copies on GPU 0.
std::vector<Array> RunOnArrays(const Kernel& kernel, std::span<const Array> inputs,
                               std::span<const Number> scalars = {});

}  // namespace kiln
