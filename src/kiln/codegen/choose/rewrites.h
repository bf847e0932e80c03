#pragma once

#include <span>
#include <utility>
#include <vector>

#include "kiln/codegen/plan_builder.h"
#include "kiln/codegen/steps/step_loop.h"
#include "kiln/codegen/tensor/stage.h"

// Whether each of the passes in rewrite/ pays, on the plan's target.
namespace kiln {

// Whether a second fold of the same values would cost another trip to memory, or round of a
// cluster.
bool IsLongFold(const Terms& terms, const PlanBuilder& plan, const Stage& fold);
bool PrefersOnlineSoftmax(const Terms& terms, const PlanBuilder& plan, const Stage& maximum);

// Whether chained products are faster than storing what the first ones give.
bool IsWorthChaining(const PlanBuilder& plan, const Stage& chain);

// Whether a product is so quick beside memory that its neighbours should be arranged around it.
bool IsBoundByNeighbours(const Terms& terms, const PlanBuilder& plan, const Stage& product);
// Whether the target has a kernel for a product with a partner.
bool HasPairedProducts(const Target& target);

// Whether a scan of affine maps is faster than the recurrence that it stands for.
bool PrefersScan(const Terms& terms, const PlanBuilder& plan, const Stage& scan);

// Whether these loops, which run one after another, are faster than storing their states.
bool AreWorthRunning(const Terms& terms, const PlanBuilder& plan,
                     std::span<const std::pair<steps::Loop, steps::Tiling>> loops);

struct ArgFoldTypes {
  DType value;
  DType position;
};
ArgFoldTypes ArgFoldTypesFor(const Target& target, DType value, const Extent& length);

// The loads of inputs that a stage should read from a transposed copy.
std::vector<TermId> LoadsToTranspose(const Terms& terms, const PlanBuilder& plan,
                                     const Stage& stage);

// The folded axes that should be folded by themselves first, or none.
AxisSet AxesToFoldFirst(const Terms& terms, const PlanBuilder& plan, const Stage& fold);

// Whether a map should join those before it, which fill other parts of the same buffer.
bool PrefersOneCopy(const Terms& terms, const PlanBuilder& plan, const Stage& copies,
                    const Stage& next);

// Whether a custom stage is a product whose epilogue does well to start the sums of its results.
bool SumsInEpilogue(const Terms& terms, const PlanBuilder& plan, const Stage& stage);
// For such a product, with all that its epilogue would then work out.
bool HasTimeToSum(const Terms& terms, const Stage& product, std::span<const TermId> epilogue);

}  // namespace kiln
