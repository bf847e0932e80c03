#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

#include "kiln/graph/graph.h"

namespace kiln {

// The values are wire tags.
enum class SubgroupReduceOp : uint8_t { kAdd = 1, kMul, kMin, kMax, kAnd, kOr, kXor };

inline constexpr uint32_t kMaxSubgroupWidth = 32;

struct SubgroupReduceInfo {
  SubgroupReduceOp op;
  std::string_view name;
  bool bitwise;  // Takes u32 only.
  uint32_t u32_identity;
  std::optional<double> float_identity;
  FoldKind combine;  // Unlike in a tensor fold, float min and max skip NaN and put -0 below +0.

  constexpr uint8_t tag() const { return static_cast<uint8_t>(op); }
};

inline constexpr auto kSubgroupReduceOps = [] {
  using enum SubgroupReduceOp;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return std::to_array<SubgroupReduceInfo>({
      {kAdd, "add", false, 0, 0.0, FoldKind::kAdd},
      {kMul, "mul", false, 1, 1.0, FoldKind::kMul},
      {kMin, "min", false, UINT32_MAX, kInfinity, FoldKind::kMin},
      {kMax, "max", false, 0, -kInfinity, FoldKind::kMax},
      {kAnd, "and", true, UINT32_MAX, std::nullopt, FoldKind::kAnd},
      {kOr, "or", true, 0, std::nullopt, FoldKind::kOr},
      {kXor, "xor", true, 0, std::nullopt, FoldKind::kXor},
  });
}();

constexpr const SubgroupReduceInfo& InfoOf(SubgroupReduceOp op) {
  return kSubgroupReduceOps[static_cast<size_t>(op) - 1];
}

// Throws kInvalid, naming the number, if no op has this tag.
SubgroupReduceOp SubgroupReduceOpFromTag(uint32_t tag);

}  // namespace kiln
