#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kiln/codegen/tensor/rewriter.h"
#include "kiln/codegen/tensor/terms.h"
#include "kiln/graph/graph.h"

namespace kiln {

// An associative way to combine values, or tuples of them. The first seven are FoldKind's.
enum class Monoid : uint8_t {
  kAdd,
  kMul,
  kMin,
  kMax,
  kAnd,
  kOr,
  kXor,
  kScaledSum,  // (m, s), the number s * exp(m). A NaN is in m.
  kMoments,    // (count, a centre near the mean, sum of x - centre, sum of its squares).
  kArgMin,     // (value, position): the first NaN, or else the first extreme.
  kArgMax,
  kComplexMul,  // (re, im), by the textbook formula.
  kAffine,      // (a, b), the map x -> a * x + b. It alone does not commute, so only scans use it.
};

struct Store {
  BufferId buffer = 0;
  Index offset;
  bool needed = true;  // False if only the kernel that makes the value uses it.
};

class Launcher;
struct FusedKernel;

// The algorithm of a stage that is not a sweep, such as a matrix product or a sort.
class Algorithm {
 public:
  virtual ~Algorithm() = default;

  // Whether later maps over the stage's totals may join its kernel, as `row_stages`. The row is
  // then a total's row-major position, and the total a kResult term.
  virtual bool TakesEpilogue() const = 0;
  // Adds the launches for `kernel.custom`. Within a recurrence, the stage may have gained time as
  // its first axis.
  virtual void Schedule(Launcher& launcher, const FusedKernel& kernel) const = 0;
};

// A loop nest that writes to memory: the small core that every op is lowered to.
struct Stage {
  enum class Kind : uint8_t {
    kMap,         // Stores the values.
    kFold,        // Combines the values along the folded axes, in any order.
    kScan,        // Combines them along the one folded axis, and stores each prefix.
    kRecurrence,  // Stores the state that enters each step. The values load it and give the next.
    kCustom,      // Whatever `algorithm` makes of the values. Fusion leaves its axes alone.
  };

  Kind kind = Kind::kMap;
  Shape shape;  // Axis i has slot i.
  AxisSet folded = 0;
  std::vector<TermId> values;
  std::vector<Store> stores;    // For each value, at every point. A fold has none.
  std::vector<Store> totals;    // For each value, after the folded axes. A map has none.
  std::vector<TermId> initial;  // The state before the first step; the identity if empty.
  Monoid monoid = Monoid::kAdd;
  bool reverse = false;
  bool exclusive = false;
  bool overwrites = false;  // It replaces what earlier stages read, so it runs after all of them.
  ValueId origin = 0;
  std::shared_ptr<const Algorithm> algorithm;

  bool IsOrdered() const { return kind == Kind::kScan || kind == Kind::kRecurrence; }
  // The values, the initial state, and the atoms of the offsets.
  std::vector<TermId> Roots() const;
  std::vector<Store> Writes() const;
  // Leaves the shape and the folded axes to the caller.
  void Rewrite(Rewriter& rewrite);
};

// Stages that run in order, once or `repeats` times.
struct Section {
  std::vector<Stage> stages;
  std::optional<Extent> repeats;
  std::optional<BufferId> limit;  // Ends the repeats early. See PlanBuilder::Repeat.
};

// The buffers that a stage loads from, sorted.
std::vector<BufferId> Reads(const Terms& terms, const Stage& stage);

// The row-major position of the point at axes 0, 1, ...
Index DenseOffset(Terms& terms, const Shape& shape);

// A value in the narrowest form that holds it: without the cast that widens a narrow float.
TermId Narrowest(const Terms& terms, TermId value);

// How far an offset usually moves with one step along an axis, carries between digits aside.
// Nothing if that depends on data.
std::optional<Extent> StrideAlong(const Terms& terms, const Index& offset, int slot);

}  // namespace kiln
