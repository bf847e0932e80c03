#include <vector>

#include "kiln/graph/assembler.h"
#include "kiln/graph/grad/rules.h"

namespace kiln::grad {
namespace {

// The one active operand of a node that only scales or rounds it.
std::optional<size_t> ScaledOperand(const Node& node, const std::vector<bool>& is_active) {
  const auto& operands = node.operands;
  const auto only_one = [&](size_t i, size_t j) -> std::optional<size_t> {
    if (is_active[operands[i]] == is_active[operands[j]]) return std::nullopt;
    return is_active[operands[i]] ? i : j;
  };
  switch (node.op) {
    case Op::kCast:
    case Op::kMulScalar:
      return 0;
    case Op::kMul:
      return only_one(0, 1);
    case Op::kDiv:
      return only_one(0, 1) == 0 ? std::optional<size_t>(0) : std::nullopt;
    default:
      return std::nullopt;
  }
}

}  // namespace

// A softmax's rule sums each weight times its adjoint along the keys. That equals the sum of the
// result times its own adjoint, which needs no pass over the scores.
std::optional<std::pair<Value, Value>> AttentionAdjoint(const Site& product,
                                                        const std::vector<bool>& is_active) {
  const DType dtype = product.result.dtype();
  Site site{product.operand(0)};
  Shape shape = product.result.shape();
  shape.back() = site.result.shape().back();
  std::vector<size_t> path;
  while (true) {
    const Value weights = site.result;
    if (weights.shape() != shape || !IsFloat(weights.dtype()) || SizeOf(weights.dtype()) == 1 ||
        site.node().operands.empty()) {
      return std::nullopt;
    }
    if (site.node().op == Op::kFused && site.node().operands.size() == 1) break;
    const std::optional<size_t> next = ScaledOperand(site.node(), is_active);
    if (!next) return std::nullopt;
    site.result = site.operand(path.emplace_back(*next));
  }

  site = {product.operand(0), FoldAdjoint(product, 0)};
  for (const size_t operand : path)
    site = {site.operand(operand), ElementwiseAdjoint(site, operand)};
  // As the product with the values rounds it, so that the two cancel.
  const Value g = Widen(As(product.Expanded(), dtype));
  const Value dot =
      As(Sum(g * Widen(product.result), -1, kKeepDim), ComputeType(site.result.dtype()));
  return std::pair(site.operand(0), Widen(site.result) * (site.Expanded() - dot));
}

}  // namespace kiln::grad
