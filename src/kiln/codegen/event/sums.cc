#include "kiln/codegen/event/sums.h"

#include <map>

#include "kiln/codegen/event/min_cut.h"

namespace kiln::event {
namespace {

// In arithmetic instructions. An accumulator takes an addition, and a register throughout.
constexpr int kAccumulatorCost = 3;
// Past this the search for a cut could outlast the compile, and each term is summed as it is.
constexpr size_t kMostCandidates = 20'000;

bool Varies(Expr node) { return node->stage == Stage::kEvent; }

bool IsLinear(Expr node) {
  if (node->op == NodeOp::kNeg) return Varies(node);
  if (node->op == NodeOp::kMul) return Varies(node.operand(0)) != Varies(node.operand(1));
  return node->IsAdd() && Varies(node.operand(0)) && Varies(node.operand(1));
}

// A node on which the terms depend linearly.
struct Candidate {
  bool movable = false;  // It is linear itself, and nothing else needs it at each event.
  int vertex = 0;        // On the source's side if it is computed at each event.
  int uses = 0;          // On the source's side if all that read it are too.
};

std::map<NodeId, Candidate> FindCandidates(std::span<const Expr> terms, NodeId first_movable) {
  ExprGraph& graph = terms[0].graph();
  std::map<NodeId, Candidate> candidates;
  for (const Expr term : terms) candidates[term.id()];
  std::vector<bool> pinned(graph.size());
  for (NodeId id = graph.size(); id-- > first_movable;) {
    const auto candidate = candidates.find(id);
    if (candidate == candidates.end() && !pinned[id]) continue;
    const bool movable = !pinned[id] && IsLinear({&graph, id});
    if (movable) candidate->second.movable = true;
    for (const NodeId operand : graph[id].operands) {
      if (!movable) {
        pinned[operand] = true;
      } else if (graph[operand].stage == Stage::kEvent) {
        candidates[operand];
      }
    }
  }
  return candidates;
}

// By vertex: whether it stays with the events.
std::vector<bool> CheapestCut(std::span<const Expr> terms,
                              std::map<NodeId, Candidate>& candidates) {
  const ExprGraph& graph = terms[0].graph();
  FlowNetwork network;
  for (auto& [id, candidate] : candidates) {
    candidate.vertex = network.AddVertex();
    candidate.uses = network.AddVertex();
    network.AddEdge(candidate.vertex, candidate.uses, kAccumulatorCost);
    if (!candidate.movable || candidates.size() > kMostCandidates) {
      network.AddEdge(FlowNetwork::kSource, candidate.vertex, FlowNetwork::kUnbounded);
      continue;
    }
    if (graph[id].op != NodeOp::kNeg) network.AddEdge(candidate.vertex, FlowNetwork::kSink, 1);
    for (const NodeId operand : graph[id].operands) {
      if (graph[operand].stage != Stage::kEvent) continue;
      network.AddEdge(candidate.vertex, candidates.at(operand).vertex, FlowNetwork::kUnbounded);
      network.AddEdge(candidates.at(operand).uses, candidate.vertex, FlowNetwork::kUnbounded);
    }
  }
  for (const Expr term : terms) {
    network.AddEdge(candidates.at(term.id()).uses, FlowNetwork::kSink, FlowNetwork::kUnbounded);
  }
  return network.Cut();
}

}  // namespace

Expr SumOverEvents(Expr term, Expr weight) {
  term = Convert(term, kF64);
  if (weight) term = term * weight;
  if (term.IsConstant(0)) return term;
  return Apply(NodeOp::kTotal, {Apply(NodeOp::kAccumulate, {term})});
}

std::vector<Expr> SumOverEvents(std::span<const Expr> terms, Expr weight, NodeId first_movable) {
  ExprGraph& graph = terms[0].graph();
  std::map<NodeId, Candidate> candidates = FindCandidates(terms, first_movable);
  const std::vector<bool> stays = CheapestCut(terms, candidates);

  std::map<NodeId, Expr> moved;
  const auto sum_of = [&](Expr node) {
    const auto found = moved.find(node.id());
    return found == moved.end() ? SumOverEvents(node, weight) : found->second;
  };
  for (const auto& [id, candidate] : candidates) {
    if (stays[candidate.vertex]) continue;
    const Expr node(&graph, id);
    std::vector<Expr> in;
    for (size_t i = 0; i < node->operands.size(); ++i) {
      const Expr operand = node.operand(i);
      in.push_back(Varies(operand) ? sum_of(operand) : Convert(operand, kF64));
    }
    if (node->op == NodeOp::kNeg) {
      moved[id] = -in[0];
    } else {
      moved[id] = node->IsAdd() ? in[0] + in[1] : in[0] * in[1];
    }
  }
  std::vector<Expr> sums;
  for (const Expr term : terms) sums.push_back(sum_of(term));
  return sums;
}

}  // namespace kiln::event
