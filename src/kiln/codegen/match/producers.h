#pragma once

#include <optional>
#include <span>

#include "kiln/codegen/plan_builder.h"
#include "kiln/codegen/tensor/stage.h"

namespace kiln {

// Looks through loads to the stages that wrote them. A formula is then recognised whatever layout
// ops lie within it, and whichever of its parts were stored.
class Producers {
 public:
  // `stages` are the earlier ones of the same section.
  Producers(Terms& terms, const PlanBuilder& plan, std::span<const Stage> stages)
      : terms(terms), plan_(plan), stages_(stages) {}

  // The stage that wrote all of a load's buffer, and its point that gave the element.
  struct Producer {
    const Stage* stage;
    Point point;
  };
  std::optional<Producer> Of(TermId load) const;
  TermId ValueAt(const Producer& producer, TermId value) const;

  // What a map stored, if the term loads that. Any other term is returned as it is.
  TermId Open(TermId term) const;
  // What `total` is the fold of, if that fold runs along these axes of the shape.
  std::optional<TermId> Folded(TermId total, Monoid monoid, const Shape& shape, AxisSet axes) const;

  struct Pair {
    TermId first = 0;
    TermId second = 0;
    bool operator==(const Pair&) const = default;
  };
  // Each opens the term, and gives its operands if it is that op.
  std::optional<TermId> Unary(TermId term, Op op) const;
  std::optional<Pair> Binary(TermId term, Op op) const;
  std::optional<Pair> Difference(TermId term) const;  // Also a + -b.
  std::optional<Pair> Quotient(TermId term) const;    // Also a * recip(b) and a * (1 / b).

  bool IsConstant(TermId term, double value) const;  // After rounding it to the term's dtype.

  Terms& terms;

 private:
  const PlanBuilder& plan_;
  std::span<const Stage> stages_;
};

}  // namespace kiln
