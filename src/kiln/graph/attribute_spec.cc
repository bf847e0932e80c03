#include "kiln/graph/attribute_spec.h"

#include <algorithm>
#include <array>
#include <string>

#include "kiln/base/error.h"

namespace kiln {
namespace {

using Words = std::span<const std::string_view>;

OpKind KindOf(const Node& node) {
  if (node.op == Op::kPrefixScan) return node.attributes.scan;
  if (node.op == Op::kScatter) return node.attributes.scatter;
  if (node.op == Op::kFused) return node.attributes.fused;
  return node.attributes.fold;
}

template <typename Enum>
std::vector<std::string_view> NamesOfMembers(EnumSet<Enum> set, int count) {
  std::vector<std::string_view> names;
  for (int i = 0; i < count; ++i) {
    if (set.Contains(static_cast<Enum>(i))) names.push_back(NameOf(static_cast<Enum>(i)));
  }
  return names;
}

}  // namespace

AttributeSpec SpecOf(const Node& node) {
  using enum Attribute;
  const PrimitiveOpDescriptor& op = Describe(node.op);
  const Attributes& from = node.attributes;
  AttributeSpec spec;
  if (op.Has(kKind)) spec.kind = KindOf(node);
  if (op.Has(kAxes)) spec.axes.emplace(from.axes.begin(), from.axes.end());
  if (op.Has(kPerm)) spec.perm.emplace(from.perm.begin(), from.perm.end());
  if (op.Has(kRole)) spec.role = from.role;
  if (op.Has(kAxis)) spec.axis = from.axis;
  if (op.Has(kKeepdim)) spec.keepdim = from.keepdim;
  if (op.Has(kReverse)) spec.reverse = from.reverse;
  if (op.Has(kExclusive)) spec.exclusive = from.exclusive;
  if (op.Has(kDescending)) spec.descending = from.descending;
  if (op.Has(kStart)) spec.start = from.start;
  if (op.Has(kLength)) spec.length = from.length;
  if (op.Has(kStep)) spec.step = from.step;
  if (op.Has(kDilation)) spec.dilation = from.dilation;
  if (op.Has(kShift)) spec.shift = from.shift;
  if (op.Has(kDiagonal)) spec.diagonal = from.diagonal;
  if (op.Has(kExponent)) spec.exponent = from.exponent;
  if (op.Has(kPads)) spec.pads = from.pads;
  if (op.Has(kMode)) spec.mode = from.mode;
  if (op.Has(kOob)) spec.oob = from.oob;
  if (op.Has(kValue)) spec.value = from.value;
  if (op.Has(kMin)) spec.min = from.min;
  if (op.Has(kMax)) spec.max = from.max;
  if (op.Has(kSlot)) spec.slot = from.slot;
  if (op.Has(kIndex)) spec.index = from.index;
  if (op.Has(kNXs)) spec.n_xs = from.n_xs;
  if (op.Has(kBound)) spec.bound = from.bound;
  if (op.Has(kEmit)) spec.emit = from.emit;
  if (op.Has(kEarlyExit)) spec.early_exit = from.early_exit;
  if (op.Has(kDType)) spec.dtype = node.type.dtype;
  if (op.Has(kShape)) spec.shape = node.type.shape;
  if (op.Has(kK)) spec.k = from.k;
  if (op.Has(kLargest)) spec.largest = from.largest;
  if (node.op == Op::kScan) {
    if (from.axis == 0) spec.axis.reset();
    if (!from.reverse) spec.reverse.reset();
    if (from.n_carries != 1) spec.n_carries = from.n_carries;
    if (from.n_ys != 1) spec.n_ys = from.n_ys;
  }
  return spec;
}

Words WordsFor(FoldKind) {
  static constexpr std::string_view kWords[] = {"add", "mul", "min", "max", "and", "or", "xor"};
  return kWords;
}

Words WordsFor(ScanKind) {
  static constexpr std::string_view kWords[] = {"cumsum", "cumprod", "cummax", "cummin",
                                                "log_cumsum_exp"};
  return kWords;
}

Words WordsFor(ScatterKind) {
  static constexpr std::string_view kWords[] = {"assign", "add", "min", "max"};
  return kWords;
}

Words WordsFor(FusedKind) {
  static constexpr std::string_view kWords[] = {"softmax_last_dim", "softmax_last_dim_backward"};
  return kWords;
}

Words WordsFor(PadMode) {
  static constexpr std::string_view kWords[] = {"constant", "reflect", "replicate"};
  return kWords;
}

Words WordsFor(OutOfBounds) {
  static constexpr std::string_view kWords[] = {"error", "clamp", "zero", "skip"};
  return kWords;
}

Words WordsFor(ScanRole) {
  static constexpr std::string_view kWords[] = {"carry", "elem"};
  return kWords;
}

Words WordsFor(ScanEmit) {
  static constexpr std::string_view kWords[] = {"all", "final"};
  return kWords;
}

Words WordsFor(DType) {
  static constexpr auto kWords = [] {
    std::array<std::string_view, kTensorDTypeCount> words;
    for (size_t i = 0; i < words.size(); ++i) words[i] = kDTypes[i].name;
    return words;
  }();
  return kWords;
}

size_t FindWord(std::string_view word, Words words) {
  const auto found = std::ranges::find(words, word);
  if (found != words.end()) return found - words.begin();
  std::string choices;
  for (const std::string_view choice : words) choices += Format(", {}", choice);
  Invalid("{} is not one of {}", Quote(word), choices.substr(2));
}

std::vector<std::string_view> NamesIn(DTypeSet dtypes) {
  return NamesOfMembers(dtypes, kTensorDTypeCount);
}

std::vector<std::string_view> NamesIn(AttributeSet attributes) {
  return NamesOfMembers(attributes, kAttributeCount);
}

OpKind AnyKindOf(Op op) { return KindOf({.op = op}); }

}  // namespace kiln
