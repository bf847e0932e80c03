#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kiln/base/extent.h"

namespace kiln {

using TermId = uint32_t;

// A set of axes, with one bit for each slot.
using AxisSet = uint32_t;
constexpr AxisSet AxisBit(int slot) { return AxisSet{1} << slot; }

// The shape with extent 1 for the axes that are not in `kept`.
Shape Restrict(Shape shape, AxisSet kept);
inline Extent CountAlong(const Shape& shape, AxisSet axes) {
  return ElementCount(Restrict(shape, axes));
}
// The axes whose extent is not 1.
AxisSet AxesIn(const Shape& shape);
// An extent's size if every symbol is large.
double Nominal(const Extent& extent);
// Whether an extent is a constant below the limit. A symbol is taken to be large.
inline bool IsBelow(const Extent& extent, int64_t limit) {
  return extent.IsConstant() && extent.constant() < limit;
}

// A position: an extent plus a weighted sum of atoms (axes, quotients and clamped values).
//
// There is no remainder atom. x mod d is spelled x - d * (x / d), so the digits of a reshape cancel
// when a dense layout puts them back together, and axes coalesce with no rule for it.
struct Index {
  struct Addend {
    TermId atom = 0;
    Extent weight;
    bool operator==(const Addend&) const = default;
  };

  Index(Extent constant) : constant(std::move(constant)) {}
  Index(int64_t constant = 0) : constant(constant) {}
  static Index Atom(TermId atom);

  bool IsConstant() const { return addends.empty(); }
  // The largest integer known to divide every value; 0 for the index 0.
  int64_t KnownFactor() const;

  friend Index operator+(const Index& a, const Index& b);
  friend Index operator*(const Index& a, const Extent& scale);
  friend Index operator-(const Index& a, const Index& b) { return a + b * -1; }
  bool operator==(const Index&) const = default;

  Extent constant;
  std::vector<Addend> addends;  // Sorted by atom; no weight is 0.
};

// One index for each axis of a tensor.
using Point = std::vector<Index>;

Index Dot(const Point& point, const Shape& strides);

}  // namespace kiln
