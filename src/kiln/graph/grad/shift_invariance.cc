#include "kiln/graph/grad/shift_invariance.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

namespace kiln::grad {
namespace {

// The search gives up past this many uses, which keeps the pass linear.
constexpr size_t kMostUses = 32;

// What adding t to the maximum does to a value: it adds `shift` t, or multiplies by exp(`scale` t).
// At most one of the two is not zero.
struct Response {
  int64_t shift = 0;
  int64_t scale = 0;

  bool IsNone() const { return shift == 0 && scale == 0; }
};

std::optional<Response> Respond(const Node& node, Response a, Response b, const Node& maximum) {
  const auto when = [](bool holds, Response response) {
    return holds ? std::optional(response) : std::nullopt;
  };
  const bool shifts = a.scale == 0 && b.scale == 0;
  const bool scales = a.shift == 0 && b.shift == 0;
  const Attributes& fold = node.attributes;
  if (node.type.shape.size() != maximum.type.shape.size()) return std::nullopt;
  switch (node.op) {
    case Op::kCast:
      return when(IsFloat(node.type.dtype), a);
    case Op::kNeg:
      return Response{-a.shift, a.scale};
    case Op::kAdd:
    case Op::kAddScalar:
      return when(shifts, {.shift = a.shift + b.shift});
    case Op::kSub:
      return when(shifts, {.shift = a.shift - b.shift});
    case Op::kMul:
    case Op::kMulScalar:
      return when(scales, {.scale = a.scale + b.scale});
    case Op::kDiv:
      return when(scales, {.scale = a.scale - b.scale});
    case Op::kRecip:
      return when(scales, {.scale = -a.scale});
    case Op::kExp:
      return when(shifts, {.scale = a.shift});
    case Op::kLog:
      return when(scales, {.shift = a.scale});
    case Op::kReduce:
    case Op::kMeanDim:
      return when(scales && fold.fold == FoldKind::kAdd && fold.keepdim &&
                      std::ranges::includes(maximum.attributes.axes, fold.axes),
                  a);
    default:
      return std::nullopt;
  }
}

bool Cancels(const Graph& graph, ValueId maximum, const std::vector<std::vector<ValueId>>& users,
             const std::vector<bool>& is_output) {
  std::map<ValueId, Response> responses;
  std::set<ValueId> pending = {maximum};
  size_t uses = 0;
  while (!pending.empty()) {
    const ValueId value = pending.extract(pending.begin()).value();
    const Node& node = graph.NodeOf(value);
    const Response second = node.operands.size() > 1 ? responses[node.operands[1]] : Response{};
    const std::optional<Response> response =
        value == maximum
            ? Response{.shift = 1}
            : Respond(node, responses[node.operands[0]], second, graph.NodeOf(maximum));
    if (!response) return false;
    if (response->IsNone()) continue;
    uses += users[value].size();
    if (is_output[value] || uses > kMostUses) return false;
    responses[value] = *response;
    pending.insert(users[value].begin(), users[value].end());
  }
  return true;
}

}  // namespace

std::vector<ValueId> CancellingMaxima(const Graph& graph) {
  std::vector<std::vector<ValueId>> users(graph.inputs.size() + graph.nodes.size());
  std::vector<bool> is_output(users.size());
  for (const ValueId output : graph.outputs) is_output[output] = true;
  std::vector<ValueId> maxima;
  for (ValueId value = graph.inputs.size(); value < users.size(); ++value) {
    const Node& node = graph.NodeOf(value);
    for (const ValueId operand : node.operands) users[operand].push_back(value);
    const Attributes& fold = node.attributes;
    if (node.op == Op::kReduce && fold.fold == FoldKind::kMax && fold.keepdim)
      maxima.push_back(value);
  }
  std::erase_if(maxima, [&](ValueId value) { return !Cancels(graph, value, users, is_output); });
  return maxima;
}

}  // namespace kiln::grad
