#pragma once

#include <map>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "kiln/codegen/event/array_loops.h"
#include "kiln/codegen/event/expression.h"
#include "kiln/codegen/event/invariants.h"
#include "kiln/codegen/plan_builder.h"

namespace kiln::event {

// Emits the nodes of one stage, fusing each product into the one addition that reads it. What
// needs more than its operands, such as an input or an effect, is left to a subclass.
class Evaluator {
 public:
  Evaluator(const InvariantReader& invariants, int lanes, const Workspace& workspace = {});
  Evaluator(const Evaluator&) = delete;
  Evaluator& operator=(const Evaluator&) = delete;
  virtual ~Evaluator() = default;

  // Afterwards Get() gives the nodes in `kept`.
  void Run(std::span<const NodeId> nodes, std::span<const NodeId> kept = {});
  ir::Value Get(NodeId id);
  // Run() leaves a node alone that has a value already.
  void Define(NodeId id, const ir::ComplexValue& value) { values_[id] = value; }

 protected:
  // A node that is not complex has only a real part, and an effect has neither.
  virtual ir::ComplexValue EvaluateSpecial(NodeId id);

  KernelBuilder& kernel() const { return invariants_.kernel(); }
  const ExprGraph& graph() const { return invariants_.graph(); }
  Array GetArray(NodeId id) const;
  ir::Value AddTo(ir::Value sum, NodeId term, bool negate = false);

 private:
  // An effect, or one real of a pack.
  struct Follower {
    NodeId node;
    int position;
  };

  bool IsOwn(NodeId id) const { return uses_.contains(id); }
  bool IsLoneProduct(NodeId id) const;
  bool IsLoneSumOfProducts(NodeId id) const;
  void Fuse(NodeId id);
  void PlanFusion(const Node& node);
  void PlanFollowers(NodeId id);
  void Follow(const Follower& follower);
  ir::ComplexValue Evaluate(NodeId id);
  ir::Value EvaluateAdd(const Node& node);
  void EvaluateArray(NodeId id);

  InvariantReader invariants_;
  int lanes_;
  Workspace workspace_;
  ArrayLayout layout_;
  std::unordered_map<NodeId, int> uses_;
  std::unordered_set<NodeId> fused_;
  std::unordered_set<NodeId> cleared_packs_;
  // What runs as soon as a node has been reached, so that its value need not be held.
  std::map<NodeId, std::vector<Follower>> followers_;
  std::unordered_map<NodeId, ir::ComplexValue> values_;
  std::unordered_map<NodeId, ir::Value> recent_invariants_;
};

}  // namespace kiln::event
