#include "kiln/codegen/event/evaluator.h"

#include <algorithm>

#include "kiln/base/error.h"
#include "kiln/codegen/ir/math.h"
#include "kiln/codegen/ir/real.h"

namespace kiln::event {
namespace {

// In nodes. Reading an invariant again costs less than holding it, as from a value to its gradient.
constexpr int kInvariantLifetime = 64;

bool IsPositiveZero(const Node& node) { return node.op == NodeOp::kConstant && node.index == 0; }

// A GPU's exact division is longer, and its branch keeps it from overlapping with anything.
ir::Value EmitInverseOfNorm(ir::Value norm) {
  if (!norm.builder().target().is_cuda()) return 1.0 / norm;
  if (norm.dtype() == kF32) return ir::Call("rcp.approx.f32", {&norm, 1});
  // Unlike an estimate of the reciprocal, that of the root is never flushed to zero.
  const ir::Value root = ir::Call("rsqrt.approx.ftz.f64", {&norm, 1});
  const ir::Value estimate = root * root;
  const ir::Value error = ir::MulAdd(-norm, estimate, 1.0);
  return ir::MulAdd(ir::MulAdd(error, error, error), estimate, estimate);
}

// Inverting the bits of an exponent all but negates it.
ir::Value EmitUnitScale(ir::Value re, ir::Value im) {
  const ir::Value exponent = ir::ToBits(ir::Like(re, ir::kInfinity));
  return ir::FromBits(Min(~ir::ToBits(re) & exponent, ~ir::ToBits(im) & exponent));
}

}  // namespace

Evaluator::Evaluator(const InvariantReader& invariants, int lanes, const Workspace& workspace)
    : invariants_(invariants), lanes_(lanes), workspace_(workspace) {}

void Evaluator::Run(std::span<const NodeId> nodes, std::span<const NodeId> kept) {
  layout_ = LayOutArrays(graph(), nodes, kept);
  for (const NodeId id : nodes) {
    if (!graph()[id].IsGiven()) uses_[id] = 0;
    for (const NodeId operand : graph()[id].operands) {
      if (IsOwn(operand)) ++uses_[operand];
    }
  }
  for (const NodeId id : kept) ++uses_[id];
  for (const NodeId id : nodes) {
    PlanFusion(graph()[id]);
    PlanFollowers(id);
  }
  int64_t evaluated = 0;
  for (const NodeId id : nodes) {
    if (++evaluated % kInvariantLifetime == 0) recent_invariants_.clear();
    const Node& node = graph()[id];
    if (node.IsArray()) {
      EvaluateArray(id);
    } else if (IsOwn(id) && !node.IsEffect() && !fused_.contains(id) && !values_.contains(id)) {
      Define(id, Evaluate(id));
    }
    if (const auto found = followers_.find(id); found != followers_.end()) {
      for (const Follower& follower : found->second) Follow(follower);
    }
  }
}

ir::Value Evaluator::Get(NodeId id) {
  if (const auto found = values_.find(id); found != values_.end()) return found->second.re;
  ir::Value& invariant = recent_invariants_[id];
  if (!invariant) invariant = ir::Splat(invariants_.Read(id), lanes_);
  return invariant;
}

Array Evaluator::GetArray(NodeId id) const {
  if (!IsOwn(id)) return invariants_.ReadArray(id, lanes_);
  return {workspace_, layout_.offsets.at(id), graph()[id], lanes_};
}

bool Evaluator::IsLoneProduct(NodeId id) const {
  if (!IsOwn(id) || uses_.at(id) != 1) return false;
  const Node& node = graph()[id];
  return node.op == NodeOp::kMul || (node.op == NodeOp::kNeg && IsLoneProduct(node.operands[0]));
}

// One part of a complex product.
bool Evaluator::IsLoneSumOfProducts(NodeId id) const {
  if (!IsOwn(id) || uses_.at(id) != 1) return false;
  const Node& node = graph()[id];
  if (node.op == NodeOp::kNeg) return IsLoneSumOfProducts(node.operands[0]);
  return node.op == NodeOp::kLooseAdd && IsLoneProduct(node.operands[0]) &&
         IsLoneProduct(node.operands[1]);
}

void Evaluator::Fuse(NodeId id) {
  fused_.insert(id);
  if (graph()[id].op == NodeOp::kMul) return;
  for (const NodeId operand : graph()[id].operands) Fuse(operand);
}

void Evaluator::PlanFusion(const Node& node) {
  if (node.op == NodeOp::kUnfusedAdd || (!node.IsAdd() && node.op != NodeOp::kAccumulate)) return;
  for (const NodeId term : {node.operands.back(), node.operands.front()}) {
    if (IsLoneProduct(term) || (node.op != NodeOp::kAdd && IsLoneSumOfProducts(term))) {
      return Fuse(term);
    }
  }
}

void Evaluator::PlanFollowers(NodeId id) {
  const Node& node = graph()[id];
  if (node.op == NodeOp::kPack) {
    for (int position = 0; position < std::ssize(node.operands); ++position) {
      const NodeId operand = node.operands[position];
      followers_[IsOwn(operand) ? operand : id].push_back({id, position});
    }
  } else if (node.IsEffect()) {
    NodeId last = -1;
    for (const NodeId operand : node.operands) {
      if (IsOwn(operand)) last = std::max(last, operand);
    }
    followers_[last < 0 ? id : last].push_back({id, 0});
  }
}

void Evaluator::Follow(const Follower& follower) {
  const Node& node = graph()[follower.node];
  if (node.IsEffect()) {
    EvaluateSpecial(follower.node);
    return;
  }
  // One loop writes all of a pack's zeros.
  const Array pack = GetArray(follower.node);
  const auto is_zero = [&](NodeId id) { return IsPositiveZero(graph()[id]); };
  if (cleared_packs_.insert(follower.node).second && std::ranges::any_of(node.operands, is_zero)) {
    const ir::Value zero = pack.Constant(0);
    pack.Fill([&](ir::Value, ir::Value) { return ir::ComplexValue{zero, zero}; });
  }
  const NodeId part = node.operands[follower.position];
  if (!is_zero(part)) pack.StoreReal(follower.position, Get(part));
}

ir::Value Evaluator::AddTo(ir::Value sum, NodeId term, bool negate) {
  if (!fused_.contains(term)) return negate ? sum - Get(term) : sum + Get(term);
  const Node& node = graph()[term];
  if (node.op == NodeOp::kNeg) return AddTo(sum, node.operands[0], !negate);
  if (node.IsAdd()) return AddTo(AddTo(sum, node.operands[0], negate), node.operands[1], negate);
  const ir::Value factor = Get(node.operands[0]);
  return ir::MulAdd(negate ? -factor : factor, Get(node.operands[1]), sum);
}

ir::Value Evaluator::EvaluateAdd(const Node& node) {
  const bool first_is_fused = fused_.contains(node.operands[0]);
  return AddTo(Get(node.operands[first_is_fused]), node.operands[!first_is_fused]);
}

ir::ComplexValue Evaluator::Evaluate(NodeId id) {
  const Node& node = graph()[id];
  if (node.IsAdd()) return {EvaluateAdd(node)};
  if (node.op == NodeOp::kElement) return GetArray(node.operands[0]).Load(node.row, node.col);
  if (node.op == NodeOp::kImaginaryPart) return {values_.at(node.operands[0]).im};
  if (node.op == NodeOp::kTotal) return EvaluateSpecial(id);

  std::vector<ir::Value> in;
  in.reserve(node.operands.size());
  for (const NodeId operand : node.operands) in.push_back(Get(operand));
  switch (node.op) {
    case NodeOp::kNeg:
      return {-in[0]};
    case NodeOp::kMul:
    case NodeOp::kRoundedMul:
      return {in[0] * in[1]};
    case NodeOp::kMulAdd:
      return {ir::MulAdd(in[0], in[1], in[2])};
    case NodeOp::kInverseOfNorm:
      return {EmitInverseOfNorm(in[0])};
    case NodeOp::kUnitScale:
      return {EmitUnitScale(in[0], in[1])};
    case NodeOp::kAnd:
      return {in[0] & in[1]};
    case NodeOp::kOr:
      return {in[0] | in[1]};
    case NodeOp::kNot:
      return {~in[0]};
    case NodeOp::kSelect:
      return {ir::Select(in[0], in[1], in[2])};
    case NodeOp::kConvert:
      return {ir::Convert(in[0], node.dtype)};
    case NodeOp::kFunction:
      return {ir::Elementwise(static_cast<Op>(node.index), in)};
    case NodeOp::kComplexFunction: {
      const ir::ComplexValue operand{in[0], in[1]};
      return ir::ComplexElementwise(static_cast<Op>(node.index), {&operand, 1});
    }
    default:
      return EvaluateSpecial(id);
  }
}

void Evaluator::EvaluateArray(NodeId id) {
  const Node& node = graph()[id];
  if (node.op == NodeOp::kInputArray) {
    EvaluateSpecial(id);
  } else if (node.op != NodeOp::kPack) {
    std::vector<Array> operands;
    operands.reserve(node.operands.size());
    for (const NodeId operand : node.operands) operands.push_back(GetArray(operand));
    EmitArrayLoops(node.op, operands, GetArray(id));
  }
}

ir::ComplexValue Evaluator::EvaluateSpecial(NodeId /*id*/) { Bug("a node is in the wrong stage"); }

}  // namespace kiln::event
