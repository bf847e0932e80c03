#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "kiln/codegen/generate/indexing/axis_view.h"

namespace kiln {

inline constexpr int kDigitBits = 8;
inline constexpr int kDigits = 1 << kDigitBits;

// Lines of unsigned keys, each to be put in ascending order. Equal keys keep their order.
struct Sorting {
  Extent lines;
  Extent length;
  DType key_type = kU32;
  Extent passes;                     // Digits that the keys have. A constant on the host.
  std::optional<uint64_t> tied_key;  // It counts as equal to the next key up.
  bool needs_positions = true;
  bool is_mostly_long = false;  // CUDA: kernels for short lines are not worth compiling.
  // The keys at some positions of a line.
  std::function<std::vector<ir::Value>(KernelBuilder&, ir::Value line, std::span<const ir::Value>)>
      read;
  // Takes the key that has a rank, and the position that it came from.
  std::function<void(KernelBuilder&, ir::Value line, ir::Value rank, ir::Value key,
                     ir::Value position)>
      write;

  // The key as it is compared.
  ir::Value Compared(ir::Value key) const {
    return tied_key ? Select(Eq(key, *tied_key), *tied_key + 1, key) : key;
  }
  ir::Value Digit(ir::Value key, ir::Value pass) const {
    return Convert(Compared(key) >> Convert(pass * kDigitBits, key_type), kI32) & (kDigits - 1);
  }
};

// Short lines are ranked by counting smaller keys, and the rest by radix passes. Where the length
// is a symbol, the launch picks.
void SortOnHost(const AxisView& view, const Sorting& sorting);
void SortOnCuda(const AxisView& view, const Sorting& sorting);

// 1 if low < value <= high, or else 0.
inline Extent IsWithin(PlanBuilder& plan, const Extent& value, int64_t low, int64_t high) {
  return plan.LessEqual(low + 1, value) * plan.LessEqual(value, high);
}

}  // namespace kiln
