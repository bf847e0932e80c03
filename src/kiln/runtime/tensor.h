#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "kiln/base/dtype.h"

namespace kiln {

inline constexpr DLDevice kCpuDevice{kDLCPU, 0};

constexpr DLDataType ToDLPack(DType dtype) {
  const auto with_code = [dtype](DLDataTypeCode code) {
    return DLDataType{static_cast<uint8_t>(code), static_cast<uint8_t>(BitsOf(dtype)), 1};
  };
  if (dtype == kBF16) return with_code(kDLBfloat);
  if (dtype == kF8E4M3FN) return with_code(kDLFloat8_e4m3fn);
  if (dtype == kF8E5M2) return with_code(kDLFloat8_e5m2);
  if (IsFloat(dtype)) return with_code(kDLFloat);
  if (IsComplex(dtype)) return with_code(kDLComplex);
  return with_code(IsSigned(dtype) ? kDLInt : kDLUInt);
}

// Reads bool as a mask, which is kU8.
std::optional<DType> FromDLPack(DLDataType type);

inline std::span<const int64_t> ShapeOf(const DLTensor& tensor) {
  return {tensor.shape, static_cast<size_t>(tensor.ndim)};
}

// A row-major view. It borrows `data` and `shape`.
inline DLTensor DenseTensor(const void* data, DType dtype, std::span<const int64_t> shape,
                            DLDevice device = kCpuDevice) {
  return {.data = const_cast<void*>(data),
          .device = device,
          .ndim = static_cast<int32_t>(shape.size()),
          .dtype = ToDLPack(dtype),
          .shape = const_cast<int64_t*>(shape.data())};
}

// The stride of an axis of extent 1 does not matter, nor do those of an empty tensor.
bool IsRowMajor(const DLTensor& tensor);

// Nothing if an extent is negative, or if there are 2^48 elements or more.
std::optional<int64_t> CheckedElementCount(std::span<const int64_t> shape);

// The size of a row-major tensor whose shape is known to be within the limits.
size_t ByteCount(DType dtype, std::span<const int64_t> shape);

// Such as "[2, 3]".
std::string ListToString(std::span<const int64_t> values);

}  // namespace kiln
