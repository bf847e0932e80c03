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
