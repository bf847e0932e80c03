#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "kiln/base/dtype.h"
#include "kiln/base/number.h"
#include "kiln/codegen/tensor/index.h"
#include "kiln/graph/ops.h"

namespace kiln {

using BufferId = uint32_t;

enum class TermKind : uint8_t {
  // Atoms, which appear only within an Index.
  kAxis,       // Runs over [0, extent). `id` is its slot.
  kIteration,  // The counter of the plan's loop, in [0, extent).
  kQuotient,   // floor(index / extent).
  kClamp,      // The operand, an i64, clamped to [0, extent).

  kConstant,  // `id` holds an integer, or the bits of a double.
  kScalar,    // Launch scalar `id`.
  kIndex,     // `index`, as an i64.
  kHolds,     // index >= 0.
  kLoad,      // Buffer `id` at `index`. Where the operand, a guard, is false, it is unspecified.
  kResult,    // What this kernel's own fold or scan gives for buffer `id` at `index`.
  kApply,     // `op` of the operands. The bitwise ops also take predicates.
  kComplex,   // Part `id` of complex `op`. Each complex operand is two.
  kPowI,      // The operand to the power `id`.
  kSoftExp,   // exp of an operand that is not positive.
  kRandom,    // The Philox word for a seed, an offset, a stream and a position.
  kMulAdd,
  kCast,
  kSelect,
  kCheck,  // The first operand. The launch faults if the second holds.
};

// One element of a tensor, as an expression in axes. It is real, and only loads and casts are
// narrow.
struct Term {
  TermKind kind = TermKind::kConstant;
  DType dtype = kI64;
  Op op{};
  int64_t id = 0;
  std::vector<TermId> operands;
  Index index;
  Extent extent;
  bool operator==(const Term&) const = default;
};

// Roughly the instructions for a term, its operands aside.
int OwnCost(const Term& term);

struct Range {
  Extent lowest;
  Extent highest;
};

// Makes, simplifies and owns terms. Equal terms have one id, and operands have smaller ids.
class Terms {
 public:
  Terms();

  const Term& operator[](TermId term) const { return entries_[term].term; }
  AxisSet AxesOf(TermId term) const { return entries_[term].axes; }
  AxisSet AxesOf(const Index& index) const;
  // Bounds that hold whenever no axis is empty.
  std::optional<Range> RangeOf(const Index& index) const;

  // Calls `enter` once for each term under the roots, and goes below those for which it is true.
  void Walk(std::span<const TermId> roots, const std::function<bool(TermId)>& enter) const;
  // The terms of one kind under the roots, in order of id.
  std::vector<TermId> Find(std::span<const TermId> roots, TermKind kind) const;
  // Whether the term uses a position that comes from data, as a gather's load does.
  bool IsPicked(TermId term) const { return !Find({&term, 1}, TermKind::kClamp).empty(); }
  // Roughly the instructions for the terms under the roots that vary along all of `axes`.
  int Cost(std::span<const TermId> roots, AxisSet axes = 0) const;

  Index Axis(int slot, const Extent& extent);
  Point Axes(const Shape& shape);  // In slots 0, 1, ...
  Index Iteration(const Extent& count);
  Index FloorDiv(const Index& index, const Extent& divisor);
  Index Mod(const Index& index, const Extent& divisor);
  Index Clamp(TermId value, const Extent& extent);
  // The point at a row-major position.
  Point Digits(const Index& position, const Shape& shape);

  static constexpr TermId kFalse = 0;
  static constexpr TermId kTrue = 1;
  TermId Constant(DType dtype, const Number& number);
  std::optional<Number> AsConstant(TermId term) const;
  TermId Scalar(uint32_t slot, DType dtype);
  TermId ValueOf(const Index& index);
  TermId Holds(const Index& non_negative);
  TermId Less(const Index& a, const Index& b) { return Holds(b - a - 1); }
  TermId Load(BufferId buffer, DType dtype, const Index& offset, TermId guard = kTrue);
  TermId Result(BufferId buffer, DType dtype, const Index& offset);
  TermId Apply(Op op, std::vector<TermId> operands);
  TermId Cast(TermId value, DType dtype);
  TermId Select(TermId condition, TermId then, TermId otherwise);
  TermId Check(TermId value, TermId fault);
  TermId Truth(TermId value);  // value != 0.
  TermId And(TermId a, TermId b);
  TermId Or(TermId a, TermId b);
  TermId Not(TermId a);
  // Any term but an atom, through the function above that simplifies its kind.
  TermId Make(Term term);

 private:
  struct Entry {
    Term term;
    AxisSet axes = 0;
    std::optional<Range> range;  // Of an atom.
  };

  TermId Intern(Term term, std::optional<Range> range = std::nullopt);
  std::optional<Index> AsSmallIndex(TermId term) const;
  std::optional<TermId> ApplyToIndices(Op op, std::span<const TermId> operands);
  std::optional<TermId> ApplyToMasks(Op op, std::span<const TermId> operands);
  std::optional<Index> DivideWithoutAtom(const Index& index, const Extent& divisor) const;

  std::deque<Entry> entries_;
  std::unordered_multimap<size_t, TermId> by_hash_;
  // By root. Passes ask again and again what each stage loads.
  mutable std::unordered_map<TermId, std::vector<TermId>> loads_;
};

}  // namespace kiln
