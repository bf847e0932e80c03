#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kiln/base/dtype.h"
#include "kiln/base/extent.h"
#include "kiln/base/number.h"
#include "kiln/graph/ops.h"

namespace kiln {

// Numbers a graph's values: its inputs first, then its nodes.
using ValueId = uint32_t;

struct TensorType {
  DType dtype = kF32;
  Shape shape;
  bool operator==(const TensorType&) const = default;
};

enum class FoldKind : uint8_t { kAdd, kMul, kMin, kMax, kAnd, kOr, kXor };
enum class ScanKind : uint16_t { kCumsum, kCumprod, kCummax, kCummin, kLogCumsumExp };
enum class ScatterKind : uint8_t { kAssign, kAdd, kMin, kMax };
enum class FusedKind : uint8_t { kSoftmaxLastDim, kSoftmaxLastDimBackward };
enum class PadMode : uint8_t { kConstant, kReflect, kReplicate };
enum class OutOfBounds : uint8_t { kError, kClamp, kZero, kSkip };
enum class ScanRole : uint8_t { kCarry, kElem };
enum class ScanEmit : uint8_t { kAll, kFinal };

// A checked node's attributes. Defaults are filled in, axes are not negative, and what the op does
// not have keeps the value given here. The `dtype` and `shape` attributes are the node's type.
struct Attributes {
  int axis = 0;           // A scan's may be negative, since its operands may differ in rank.
  std::vector<int> axes;  // Sorted. Set for every fold but argmax and argmin, and reduced_count.
  std::vector<int> perm;
  bool keepdim = false;
  bool reverse = false;
  bool exclusive = false;
  bool descending = false;
  bool largest = true;
  bool early_exit = false;
  FoldKind fold = FoldKind::kAdd;
  ScanKind scan = ScanKind::kCumsum;
  ScatterKind scatter = ScatterKind::kAdd;
  FusedKind fused = FusedKind::kSoftmaxLastDim;
  PadMode mode = PadMode::kConstant;
  OutOfBounds oob = OutOfBounds::kError;
  ScanRole role = ScanRole::kCarry;
  ScanEmit emit = ScanEmit::kAll;
  std::optional<Number> value;
  std::optional<Number> min;
  std::optional<Number> max;
  int64_t exponent = 0;
  int64_t shift = 0;
  int64_t diagonal = 0;
  int64_t step = 1;
  int64_t dilation = 1;
  int64_t slot = 0;
  int64_t index = 0;
  int64_t n_xs = 0;
  int64_t n_carries = 1;
  int64_t n_ys = 1;
  Extent start;  // From the axis's beginning.
  Extent length;
  Extent bound;
  Extent k;
  std::vector<std::pair<Extent, Extent>> pads;
};

struct Input {
  std::string name;
  TensorType type;
  Shape strides;  // In elements; empty means row-major. Set by a compile option, never by a file.
};

struct Node {
  std::string name;
  Op op{};
  std::vector<ValueId> operands;  // Inputs or earlier nodes.
  Attributes attributes;
  TensorType type;
};

// What a graph demands of a launch, even through nodes that no output uses.
struct LaunchDemands {
  struct Bound {
    Extent non_negative;
    std::string reason;  // Holds no name, since graphs with different names share an artifact.
  };
  struct IntegerScalar {
    uint32_t slot = 0;
    DType dtype = kI64;
  };
  std::vector<Bound> bounds;
  uint32_t scalar_count = 0;
  std::vector<IntegerScalar> integer_scalars;  // Each must be whole and fit its dtype.
};

// A launch scalar as an extent.
struct ScalarExtent {
  int64_t slot = 0;
  auto operator<=>(const ScalarExtent&) const = default;
};

// Rounded down. Its operands use only earlier symbols.
struct Quotient {
  Extent dividend;
  Extent divisor;
  auto operator<=>(const Quotient&) const = default;
};

// What is not a polynomial stands in extents as a symbol with a definition. No input binds it, and
// like any symbol it is never negative.
using Definition = std::variant<ScalarExtent, Quotient>;
using Definitions = std::map<SymbolId, Definition>;

// A usual size for some of the symbols that inputs bind. Any other size is still right.
using Hints = std::map<SymbolId, int64_t>;

// A valid tensor graph. Whatever makes one has checked it.
struct Graph {
  std::vector<std::string> symbols;  // Names, by SymbolId.
  std::vector<Input> inputs;
  std::vector<Node> nodes;
  std::vector<ValueId> outputs;  // A canonical graph may list a value twice.
  LaunchDemands demands;
  Definitions definitions;
  Hints hints;

  bool IsInput(ValueId value) const { return value < inputs.size(); }
  const Node& NodeOf(ValueId value) const { return nodes[value - inputs.size()]; }
  const TensorType& TypeOf(ValueId value) const {
    return IsInput(value) ? inputs[value].type : NodeOf(value).type;
  }
  const std::string& NameOf(ValueId value) const {
    return IsInput(value) ? inputs[value].name : NodeOf(value).name;
  }
};

}  // namespace kiln
