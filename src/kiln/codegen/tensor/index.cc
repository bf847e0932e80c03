#include "kiln/codegen/tensor/index.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

namespace kiln {

Shape Restrict(Shape shape, AxisSet kept) {
  for (size_t slot = 0; slot < shape.size(); ++slot) {
    if ((kept & AxisBit(slot)) == 0) shape[slot] = 1;
  }
  return shape;
}

AxisSet AxesIn(const Shape& shape) {
  AxisSet axes = 0;
  for (size_t slot = 0; slot < shape.size(); ++slot) {
    if (shape[slot] != 1) axes |= AxisBit(slot);
  }
  return axes;
}

double Nominal(const Extent& extent) {
  constexpr double kSymbol = 1024;
  auto size = static_cast<double>(extent.constant());
  for (const auto& [symbols, coefficient] : extent.terms()) {
    size += static_cast<double>(coefficient) * std::pow(kSymbol, symbols.size());
  }
  return size;
}

Index Index::Atom(TermId atom) {
  Index index;
  index.addends.push_back({atom, 1});
  return index;
}

int64_t Index::KnownFactor() const {
  int64_t factor = constant.KnownFactor();
  for (const Addend& addend : addends) factor = std::gcd(factor, addend.weight.KnownFactor());
  return factor;
}

Index operator+(const Index& a, const Index& b) {
  std::vector<Index::Addend> merged;
  merged.reserve(a.addends.size() + b.addends.size());
  std::ranges::merge(a.addends, b.addends, std::back_inserter(merged), {}, &Index::Addend::atom,
                     &Index::Addend::atom);
  Index sum(a.constant + b.constant);
  for (Index::Addend& addend : merged) {
    if (sum.addends.empty() || sum.addends.back().atom != addend.atom) {
      sum.addends.push_back(std::move(addend));
      continue;
    }
    sum.addends.back().weight += addend.weight;
    if (sum.addends.back().weight == 0) sum.addends.pop_back();
  }
  return sum;
}

Index operator*(const Index& a, const Extent& scale) {
  if (scale == 0) return 0;
  Index product = a;
  product.constant *= scale;
  for (Index::Addend& addend : product.addends) addend.weight *= scale;
  return product;
}

Index Dot(const Point& point, const Shape& strides) {
  Index sum;
  for (size_t axis = 0; axis < point.size(); ++axis) sum = sum + point[axis] * strides[axis];
  return sum;
}

}  // namespace kiln
