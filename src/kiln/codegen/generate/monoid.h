#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kiln/codegen/ir/builder.h"
#include "kiln/codegen/tensor/stage.h"

// Combining values, and the lanes of one vector. Warps and blocks are in cuda/team.h.
namespace kiln {

using Tuple = std::vector<ir::Value>;

Tuple Map(const Tuple& values, const std::function<ir::Value(ir::Value)>& function);
// An absent condition holds.
Tuple Select(ir::Value condition, const Tuple& then, const Tuple& otherwise);

// With the dtypes and lanes of `like`.
Tuple Identity(Monoid monoid, const Tuple& like);
Tuple Combine(Monoid monoid, const Tuple& earlier, const Tuple& later);

// In order. There is at least one.
Tuple CombineAll(Monoid monoid, std::vector<Tuple> parts);
// Whether many tuples at once cost far less than two at a time.
inline bool CombinesInBulk(Monoid monoid) {
  return monoid == Monoid::kScaledSum || monoid == Monoid::kMoments;
}

// Combine for moments and a sample of one element or none. It needs no division, as it leaves the
// centre at the first element. Combining with the identity moves the centre to the mean again.
Tuple AddSample(const Tuple& moments, const Tuple& sample);
// The moments of the samples in a vector's lanes, about the first.
Tuple MomentsOfLanes(const Tuple& samples);

Tuple FoldLanes(Monoid monoid, Tuple values);

struct Prefixes {
  Tuple each;
  Tuple total;  // The same in every lane, or a scalar.
};
// The stage's prefixes within one vector: inclusive or exclusive, forward or reverse.
Prefixes ScanLanes(const Stage& stage, Tuple values);

}  // namespace kiln
