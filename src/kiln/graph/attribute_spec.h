#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "kiln/graph/graph.h"

namespace kiln {

// The `kind` of reduce, prefix_scan, scatter or fused.
using OpKind = std::variant<FoldKind, ScanKind, ScatterKind, FusedKind>;
using Pads = std::vector<std::pair<Extent, Extent>>;

// A node's attributes as they are written, before any check: axes may be negative and defaults
// left out. Every reader produces this and every writer consumes it.
struct AttributeSpec {
  std::optional<OpKind> kind;
  std::optional<ScanRole> role;
  std::optional<int64_t> axis;
  std::optional<std::vector<int64_t>> axes;
  std::optional<std::vector<int64_t>> perm;
  std::optional<bool> keepdim;
  std::optional<bool> reverse;
  std::optional<bool> exclusive;
  std::optional<bool> descending;
  std::optional<Extent> start;
  std::optional<Extent> length;
  std::optional<int64_t> step;
  std::optional<int64_t> dilation;
  std::optional<int64_t> shift;
  std::optional<int64_t> diagonal;
  std::optional<int64_t> exponent;
  std::optional<Pads> pads;
  std::optional<PadMode> mode;
  std::optional<OutOfBounds> oob;
  std::optional<Number> value;
  std::optional<Number> min;
  std::optional<Number> max;
  std::optional<int64_t> slot;
  std::optional<int64_t> index;
  std::optional<int64_t> n_xs;
  std::optional<Extent> bound;
  std::optional<ScanEmit> emit;
  std::optional<bool> early_exit;
  std::optional<DType> dtype;
  std::optional<Shape> shape;
  std::optional<int64_t> n_carries;
  std::optional<int64_t> n_ys;
  std::optional<Extent> k;
  std::optional<bool> largest;
};

// Calls `visit(attribute, field)` for each field of an AttributeSpec, set or not.
template <typename Spec, typename Visitor>
void ForEachField(Spec& spec, Visitor visit) {
  using enum Attribute;
  visit(kKind, spec.kind);
  visit(kRole, spec.role);
  visit(kAxis, spec.axis);
  visit(kAxes, spec.axes);
  visit(kPerm, spec.perm);
  visit(kKeepdim, spec.keepdim);
  visit(kReverse, spec.reverse);
  visit(kExclusive, spec.exclusive);
  visit(kDescending, spec.descending);
  visit(kStart, spec.start);
  visit(kLength, spec.length);
  visit(kStep, spec.step);
  visit(kDilation, spec.dilation);
  visit(kShift, spec.shift);
  visit(kDiagonal, spec.diagonal);
  visit(kExponent, spec.exponent);
  visit(kPads, spec.pads);
  visit(kMode, spec.mode);
  visit(kOob, spec.oob);
  visit(kValue, spec.value);
  visit(kMin, spec.min);
  visit(kMax, spec.max);
  visit(kSlot, spec.slot);
  visit(kIndex, spec.index);
  visit(kNXs, spec.n_xs);
  visit(kBound, spec.bound);
  visit(kEmit, spec.emit);
  visit(kEarlyExit, spec.early_exit);
  visit(kDType, spec.dtype);
  visit(kShape, spec.shape);
  visit(kNCarries, spec.n_carries);
  visit(kNYs, spec.n_ys);
  visit(kK, spec.k);
  visit(kLargest, spec.largest);
}

// The attributes that give `node` again, with the defaults written out. A scan leaves out those
// that its wire form lacks.
AttributeSpec SpecOf(const Node& node);

// How files spell an enum's values, in the enum's order.
std::span<const std::string_view> WordsFor(FoldKind);
std::span<const std::string_view> WordsFor(ScanKind);
std::span<const std::string_view> WordsFor(ScatterKind);
std::span<const std::string_view> WordsFor(FusedKind);
std::span<const std::string_view> WordsFor(PadMode);
std::span<const std::string_view> WordsFor(OutOfBounds);
std::span<const std::string_view> WordsFor(ScanRole);
std::span<const std::string_view> WordsFor(ScanEmit);
std::span<const std::string_view> WordsFor(DType);

template <typename Enum>
std::string_view WordOf(Enum value) {
  return WordsFor(value)[static_cast<size_t>(value)];
}

// The position of `word`, or an error that lists `words`.
size_t FindWord(std::string_view word, std::span<const std::string_view> words);

template <typename Enum>
Enum ParseWord(std::string_view word) {
  return static_cast<Enum>(FindWord(word, WordsFor(Enum{})));
}

std::vector<std::string_view> NamesIn(DTypeSet dtypes);
std::vector<std::string_view> NamesIn(AttributeSet attributes);

// Some value of the enum that `op` takes as its `kind`.
OpKind AnyKindOf(Op op);

}  // namespace kiln
