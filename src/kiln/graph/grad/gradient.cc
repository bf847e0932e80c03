#include "kiln/graph/gradient.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/graph/assembler.h"
#include "kiln/graph/canonical.h"
#include "kiln/graph/context.h"
#include "kiln/graph/grad/saved_values.h"
#include "kiln/graph/grad/shift_invariance.h"
#include "kiln/graph/grad/sweep.h"

namespace kiln {
namespace {

using ops::Value;

// A pass's inputs and outputs, by name.
struct Interface {
  std::vector<ValueId> wrt;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

enum class OnClash : uint8_t { kRefuse, kRename };

std::string FreeName(std::string name, const Interface& interface) {
  const auto has_it = [&](const auto& names) { return std::ranges::count(names, name) != 0; };
  while (has_it(interface.inputs) || has_it(interface.outputs)) name += '_';
  return name;
}

Interface PlanInterface(const Graph& graph, std::span<const std::string> wrt, OnClash on_clash) {
  Interface interface;
  std::unordered_map<std::string, ValueId> inputs;
  for (const Input& input : graph.inputs) {
    inputs.emplace(input.name, inputs.size());
    interface.inputs.push_back(input.name);
  }
  std::unordered_set<std::string> added;
  const auto claim = [&](const std::string& name) {
    if (!added.insert(name).second) Invalid("{} is asked for twice", Quote(name));
    if (on_clash == OnClash::kRename) return FreeName(name, interface);
    if (inputs.contains(name))
      Invalid("the backward graph needs the name {}; rename that input", Quote(name));
    return name;
  };
  if (wrt.empty()) Invalid("name at least one input to differentiate by");
  for (const std::string& name : wrt) {
    const auto input = inputs.find(name);
    if (input == inputs.end()) {
      Invalid(
          "cannot differentiate by {}: no input has that name; give one from the graph's 'inputs'",
          Quote(name));
    }
    const DType dtype = graph.TypeOf(input->second).dtype;
    if (!IsFloat(dtype)) {
      Invalid("cannot differentiate by {}: it is {}, {}, and only a real float has a gradient",
              Quote(name), NameOf(dtype), IsInteger(dtype) ? "an integer" : "complex");
    }
    interface.wrt.push_back(input->second);
    interface.outputs.push_back(claim("grad_" + name));
  }
  for (const ValueId output : graph.outputs) {
    if (IsFloat(graph.TypeOf(output).dtype))
      interface.inputs.push_back(claim("d_" + graph.NameOf(output)));
  }
  if (interface.inputs.size() == graph.inputs.size())
    Invalid("the graph has no float output to differentiate");
  return interface;
}

grad::Activity FindActivity(const Graph& forward, const std::vector<ValueId>& wrt) {
  grad::Activity activity(forward.inputs.size() + forward.nodes.size());
  for (const ValueId input : wrt) activity[input] = true;
  const std::vector<ValueId> cancelling = grad::CancellingMaxima(forward);
  for (ValueId value = forward.inputs.size(); value < activity.size(); ++value) {
    activity[value] = grad::IsActive(forward.NodeOf(value), activity) &&
                      !std::ranges::binary_search(cancelling, value);
  }
  return activity;
}

Graph Differentiate(const Graph& forward, const std::vector<ValueId>& wrt) {
  GraphAssembler graph = Reassemble(forward);
  graph.AddDemands(forward.demands);
  grad::Activity activity = FindActivity(forward, wrt);
  grad::Sweep sweep(graph, activity, forward.inputs.size());
  for (const ValueId output : forward.outputs) {
    if (!IsFloat(forward.TypeOf(output).dtype)) continue;
    sweep.Add(output, Widen(Value(graph, graph.AddInput({.type = forward.TypeOf(output)}))));
  }
  std::map<ValueId, grad::Adjoint> adjoints = std::move(sweep).Run();
  std::vector<ValueId> outputs;
  for (const ValueId id : wrt) {
    const Value input(graph, id);
    outputs.push_back(As(OrZero(adjoints[id], input), input.dtype()).id());
  }
  return std::move(graph).Finish(outputs);
}

// Gives a canonical graph the interface's names, and `original`'s names for its symbols.
Graph Rename(Graph canonical, const Graph& original, const Interface& interface) {
  for (size_t i = 0; i < canonical.inputs.size(); ++i)
    canonical.inputs[i].name = interface.inputs[i];
  for (size_t i = 0; i < original.inputs.size(); ++i) {
    const Shape& shape = original.inputs[i].type.shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const std::optional<SymbolId> symbol = canonical.inputs[i].type.shape[axis].AsSymbol();
      if (symbol && !canonical.definitions.contains(*symbol)) {
        canonical.symbols[*symbol] = original.symbols[*shape[axis].AsSymbol()];
      }
    }
  }
  for (Node& node : canonical.nodes) node.name.clear();
  GraphAssembler graph = Reassemble(canonical);
  graph.AddDemands(canonical.demands);
  std::vector<ValueId> outputs;
  outputs.reserve(interface.outputs.size());
  for (const std::string& name : interface.outputs) {
    const ValueId value = canonical.outputs[outputs.size()];
    // An output may be an input, or be listed twice.
    outputs.push_back(graph.At(value).name == name ? value : graph.Named(value, name));
  }
  return std::move(graph).Finish(outputs);
}

const Graph& TensorGraphOf(const Program& program) {
  if (!std::holds_alternative<Graph>(program)) {
    Invalid("this is an event kernel: for its derivatives, give an output the key 'gradient'");
  }
  return std::get<Graph>(program);
}

GradientPasses Split(const Graph& graph, Interface interface, Saving saving) {
  // The rules know only the canonical spellings, and they leave repeated and unused nodes behind.
  Graph forward = CanonicalizeForGradient(graph);
  Graph backward = InContext([] { return "the backward graph"; },
                             [&] { return Differentiate(forward, interface.wrt); });
  Interface own;
  for (const Input& input : graph.inputs) own.inputs.push_back(input.name);
  for (const ValueId output : graph.outputs) own.outputs.push_back(graph.NameOf(output));
  if (saving == Saving::kCostlyValues) grad::SaveCostlyValues(forward, backward);
  for (size_t i = 0; own.outputs.size() < forward.outputs.size(); ++i) {
    own.outputs.push_back(FreeName(Format("saved_{}", i), own));
    interface.inputs.push_back(FreeName(own.outputs.back(), interface));
  }
  return {Rename(std::move(forward), graph, own),
          Rename(CanonicalizeForGradient(backward), graph, interface)};
}

}  // namespace

Graph Gradient(const Program& program, std::span<const std::string> wrt) {
  const Graph& graph = TensorGraphOf(program);
  return Split(graph, PlanInterface(graph, wrt, OnClash::kRefuse), Saving::kNothing).backward;
}

GradientPasses Vjp(const Program& program, std::span<const std::string> wrt, Saving saving) {
  const Graph& graph = TensorGraphOf(program);
  return Split(graph, PlanInterface(graph, wrt, OnClash::kRename), saving);
}

}  // namespace kiln
