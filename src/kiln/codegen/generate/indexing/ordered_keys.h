#pragma once

#include <cstdint>
#include <optional>

#include "kiln/codegen/ir/builder.h"

namespace kiln {

// Maps numbers to unsigned integers that are in the same order, or the reverse, and back.
class OrderedKeys {
 public:
  OrderedKeys(DType dtype, bool descending) : dtype_(dtype), descending_(descending) {}

  DType key_type() const { return SizeOf(dtype_) == 8 ? kU64 : kU32; }
  // The two zeros keep their own keys, which are neighbours. This is the lower.
  std::optional<uint64_t> LowerZero() const;

  // Every NaN ranks above +inf.
  ir::Value Encode(ir::Value number) const;
  ir::Value Decode(ir::Value key) const;

 private:
  uint64_t SignBit() const { return uint64_t{1} << (BitsOf(dtype_) - 1); }
  uint64_t AllBits() const { return SignBit() * 2 - 1; }

  DType dtype_;
  bool descending_;
};

}  // namespace kiln
