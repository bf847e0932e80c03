#pragma once

#include <optional>
#include <set>

#include "kiln/codegen/product/product.h"

// The custom stages of matrix products and attention. Each has its result's axes first.
namespace kiln {

// Then comes the folded axis k. The values are the two operands, then the scale or the groups' ends
// if there are any, and last a partner of the right operand if there are two totals. The groups'
// axis comes before m, and is folded if they are groups of rows.
struct ProductAlgorithm final : Algorithm {
  explicit ProductAlgorithm(DType node_type, std::optional<int> grouped_slot = {})
      : node_type(node_type), grouped_slot(grouped_slot) {}

  static const ProductAlgorithm* Of(const Stage& stage) {
    return dynamic_cast<const ProductAlgorithm*>(stage.algorithm.get());
  }
  // Whether the stage is one product, with no groups and no scales.
  static bool IsPlain(const Stage& stage) {
    return Of(stage) != nullptr && stage.values.size() == 2;
  }
  // Of a product without groups. Both targets take every one that has them.
  static bool Takes(Terms& terms, PlanBuilder& plan, const Stage& stage);

  bool TakesEpilogue() const override { return true; }
  void Schedule(Launcher& launcher, const FusedKernel& kernel) const override;

  DType node_type;  // The graph allows the total to be rounded to this.
  std::optional<int> grouped_slot;
  bool is_scaled = false;
};

// Then come two folded axes: the keys, and the depth of a query. The values are the queries, the
// keys, the score, attention's own values and the weight. Its stores are statistics of the softmax.
struct AttentionAlgorithm final : Algorithm {
  AttentionAlgorithm(BufferId products, DType weight_type)
      : products(products), weight_type(weight_type) {}

  bool Takes(Terms& terms, PlanBuilder& plan, const Stage& stage) const;

  bool TakesEpilogue() const override { return true; }
  void Schedule(Launcher& launcher, const FusedKernel& kernel) const override;

  BufferId products;  // The name under which the score reads a query times a key.
  DType weight_type;
  std::set<BufferId> maxima;  // The statistics that are not sums.
};

// Then come the folded axis n, and one for each first product's depth. The values are each first
// product's operands and result, and then each total's weight and values.
struct ChainAlgorithm final : Algorithm {
  static bool Takes(Terms& terms, PlanBuilder& plan, const Stage& stage);
  // One stage for both, if the first has all the second's first products.
  static std::optional<Stage> Paired(const Stage& first, const Stage& second);

  bool TakesEpilogue() const override { return true; }
  void Schedule(Launcher& launcher, const FusedKernel& kernel) const override;
};

}  // namespace kiln
