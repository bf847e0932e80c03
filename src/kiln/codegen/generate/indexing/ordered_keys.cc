#include "kiln/codegen/generate/indexing/ordered_keys.h"

#include <array>
#include <bit>

#include "kiln/codegen/ir/real.h"

namespace kiln {
namespace {

using ir::Value;

DType UnsignedLike(DType dtype) {
  constexpr std::array kBySize = {kU8, kU16, kU32, kU64};
  return kBySize[std::countr_zero(static_cast<unsigned>(SizeOf(dtype)))];
}

}  // namespace

std::optional<uint64_t> OrderedKeys::LowerZero() const {
  return IsFloat(dtype_) ? std::optional(SignBit() - 1) : std::nullopt;
}

Value OrderedKeys::Encode(Value number) const {
  Value key = Convert(Bitcast(number, UnsignedLike(dtype_)), key_type());
  if (IsSigned(dtype_)) key = key ^ SignBit();
  if (IsFloat(dtype_)) {
    key = Select(key >= SignBit(), key ^ AllBits(), key | SignBit());
    key = Select(ir::IsNan(Convert(number, ComputeType(dtype_))), AllBits(), key);
  }
  return descending_ ? key ^ AllBits() : key;
}

Value OrderedKeys::Decode(Value key) const {
  if (descending_) key = key ^ AllBits();
  if (IsSigned(dtype_)) key = key ^ SignBit();
  if (IsFloat(dtype_)) key = Select(key >= SignBit(), key ^ SignBit(), key ^ AllBits());
  return Bitcast(Convert(key, UnsignedLike(dtype_)), dtype_);
}

}  // namespace kiln
