#include "kiln/runtime/tensor.h"

#include "kiln/base/format.h"

namespace kiln {

std::optional<DType> FromDLPack(DLDataType type) {
  if (type.lanes != 1) return std::nullopt;
  if (type.code == kDLBool && type.bits == 8) return kU8;
  for (int i = 0; i < kTensorDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    const DLDataType candidate = ToDLPack(dtype);
    if (candidate.code == type.code && candidate.bits == type.bits) return dtype;
  }
  return std::nullopt;
}

bool IsRowMajor(const DLTensor& tensor) {
  if (tensor.strides == nullptr || CheckedElementCount(ShapeOf(tensor)) == 0) return true;
  int64_t dense = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != dense) return false;
    dense *= tensor.shape[axis];
  }
  return true;
}

std::optional<int64_t> CheckedElementCount(std::span<const int64_t> shape) {
  constexpr int64_t kLimit = int64_t{1} << 48;
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) return std::nullopt;
    // It saturates, since a later extent of 0 still makes the tensor empty.
    if (__builtin_mul_overflow(count, extent, &count)) count = kLimit;
  }
  return count < kLimit ? std::optional(count) : std::nullopt;
}

size_t ByteCount(DType dtype, std::span<const int64_t> shape) {
  size_t bytes = SizeOf(dtype);
  for (const int64_t extent : shape) bytes *= extent;
  return bytes;
}

std::string ListToString(std::span<const int64_t> values) {
  std::string text;
  for (const int64_t value : values) text += Format("{}{}", text.empty() ? "" : ", ", value);
  return "[" + text + "]";
}

}  // namespace kiln
