#include "kiln/codegen/event/expression.h"

#include <algorithm>
#include <bit>

namespace kiln::event {
namespace {

Stage OwnStage(NodeOp op) {
  switch (op) {
    case NodeOp::kInput:
    case NodeOp::kInputArray:
    case NodeOp::kSubgroup:
    case NodeOp::kAccumulate:
    case NodeOp::kFaultIf:  // Even an invariant fault needs an event to happen at.
      return Stage::kEvent;
    case NodeOp::kTotal:
      return Stage::kTotal;
    default:
      return Stage::kInvariant;
  }
}

bool AreConstants(Expr a, Expr b) {
  return a->op == NodeOp::kConstant && b->op == NodeOp::kConstant;
}

Expr Commutative(NodeOp op, Expr a, Expr b) {
  return a.id() < b.id() ? Apply(op, {a, b}) : Apply(op, {b, a});
}

// Signs move outward, so that products differing only in sign are one node.
Expr Product(NodeOp op, Expr a, Expr b) {
  if (AreConstants(a, b)) return a.Constant(a->constant() * b->constant());
  if (a->op == NodeOp::kNeg) return -Product(op, a.operand(0), b);
  if (b->op == NodeOp::kNeg) return -Product(op, a, b.operand(0));
  if (b.IsConstant(1) || b.IsConstant(-1)) std::swap(a, b);
  if (a.IsConstant(1)) return b;
  if (a.IsConstant(-1)) return -b;
  return Commutative(op, a, b);
}

}  // namespace

double Node::constant() const { return std::bit_cast<double>(index); }

Expr ExprGraph::Add(Node node) {
  node.stage = std::max(node.stage, OwnStage(node.op));
  for (const NodeId operand : node.operands) {
    node.stage = std::max(node.stage, nodes_[operand]->stage);
  }
  const auto [entry, is_new] = ids_.emplace(std::move(node), size());
  if (is_new) nodes_.push_back(&entry->first);
  return {this, entry->second};
}

Expr ExprGraph::Constant(DType dtype, double value) {
  if (dtype == kF32) value = static_cast<float>(value);
  return Add({.op = NodeOp::kConstant, .dtype = dtype, .index = std::bit_cast<uint64_t>(value)});
}

bool Expr::IsConstant(double value) const {
  return (*this)->op == NodeOp::kConstant && (*this)->constant() == value;
}

Expr Apply(NodeOp op, std::initializer_list<Expr> operands, uint64_t index) {
  const Expr first = *operands.begin();
  Node node{.op = op, .dtype = first->dtype, .index = index};
  for (const Expr operand : operands) node.operands.push_back(operand.id());
  return first.graph().Add(std::move(node));
}

Expr operator-(Expr a) {
  if (a->op == NodeOp::kConstant) return a.Constant(-a->constant());
  return a->op == NodeOp::kNeg ? a.operand(0) : Apply(NodeOp::kNeg, {a});
}

Expr operator+(Expr a, Expr b) {
  if (AreConstants(a, b)) return a.Constant(a->constant() + b->constant());
  return Commutative(NodeOp::kAdd, a, b);
}

Expr UnfusedAdd(Expr a, Expr b) {
  const bool has_constant = a->op == NodeOp::kConstant || b->op == NodeOp::kConstant;
  return has_constant ? a + b : Commutative(NodeOp::kUnfusedAdd, a, b);
}

Expr operator-(Expr a, Expr b) { return a + -b; }
Expr operator*(Expr a, Expr b) { return Product(NodeOp::kMul, a, b); }
Expr operator/(Expr a, Expr b) { return b.IsConstant(1) ? a : Function(Op::kDiv, a, b); }
Expr RoundedMul(Expr a, Expr b) { return Product(NodeOp::kRoundedMul, a, b); }

Expr Function(Op op, Expr a) { return Apply(NodeOp::kFunction, {a}, static_cast<uint64_t>(op)); }

Expr Function(Op op, Expr a, Expr b) {
  return Apply(NodeOp::kFunction, {a, b}, static_cast<uint64_t>(op));
}

Expr Compare(Op op, Expr a, Expr b) {
  return a.graph().Add({NodeOp::kFunction, kBool, {a.id(), b.id()}, static_cast<uint64_t>(op)});
}

Expr Truth(Expr a) {
  const bool was_predicate = a->op == NodeOp::kConvert && a.operand(0)->dtype == kBool;
  return was_predicate ? a.operand(0) : Compare(Op::kNe, a, a.Constant(0));
}

Expr Select(Expr condition, Expr then, Expr otherwise) {
  if (then.id() == otherwise.id()) return then;
  if (then->op == NodeOp::kNeg && otherwise->op == NodeOp::kNeg) {
    return -Select(condition, -then, -otherwise);
  }
  return then.graph().Add(
      {NodeOp::kSelect, then->dtype, {condition.id(), then.id(), otherwise.id()}});
}

Expr Convert(Expr a, DType dtype) {
  if (a->dtype == dtype) return a;
  if (a->op == NodeOp::kConstant && IsFloat(dtype)) return a.graph().Constant(dtype, a->constant());
  return a.graph().Add({NodeOp::kConvert, dtype, {a.id()}});
}

Expr LooseAdd(Expr a, Expr b) {
  if (a.IsConstant(0)) return b;
  if (b.IsConstant(0)) return a;
  if (a->op == NodeOp::kNeg && b->op == NodeOp::kNeg) return -LooseAdd(-a, -b);
  return Commutative(NodeOp::kLooseAdd, a, b);
}

Expr LooseMul(Expr a, Expr b) { return a.IsConstant(0) || b.IsConstant(0) ? a.Constant(0) : a * b; }

}  // namespace kiln::event
