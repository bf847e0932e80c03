#include <map>

#include "kiln/base/format.h"
#include "kiln/worker/explain.h"

namespace kiln {
namespace {

struct Vertex {
  std::string label;
  std::vector<ValueId> operands;
};

struct Drawing {
  std::vector<Vertex> values;  // By ValueId.
  std::vector<ValueId> outputs;
};

Drawing DrawingOf(const Graph& graph) {
  Drawing drawing{.outputs = graph.outputs};
  const auto add = [&](const std::string& title, const TensorType& type, const auto& operands) {
    const std::string shape = ToString(type.shape, graph.symbols);
    drawing.values.push_back({Format("{}\\n{}{}", title, NameOf(type.dtype), shape), operands});
  };
  for (const Input& input : graph.inputs) add(input.name, input.type, std::vector<ValueId>());
  for (const Node& node : graph.nodes) {
    add(Format("{} = {}", node.name, NameOf(node.op)), node.type, node.operands);
  }
  return drawing;
}

Drawing DrawingOf(const EventKernel& kernel) {
  Drawing drawing;
  for (size_t i = 0; i < kernel.instructions.size(); ++i) {
    const KernelInstruction& instruction = kernel.instructions[i];
    drawing.values.push_back(
        {Format("{} = {}\\n{}", i, instruction.diagnostic_name(), kernel.kinds[i].ToString()),
         instruction.arguments});
  }
  for (const EventOutput& output : kernel.outputs) drawing.outputs.push_back(output.value);
  return drawing;
}

// Graphviz numbers the 12 colours of its scheme "set312" from 1.
std::string ColourOf(size_t kernel) { return Format("/set312/{}", kernel % 12 + 1); }

}  // namespace

std::string DrawKernels(const Program& canonical, const Target& target) {
  const Drawing drawing = std::visit([](const auto& form) { return DrawingOf(form); }, canonical);
  const std::vector<ExplainedKernel> kernels = ExplainKernels(canonical, target, {});
  std::string text = "digraph kiln {\n  node [shape=box, style=filled, fillcolor=white];\n";

  // A value that several kernels compute is striped with their colours.
  std::map<ValueId, std::string> colours;
  for (size_t k = 0; k < kernels.size(); ++k) {
    text += Format("  k{0} [shape=note, label=\"kernel {0}\\n{1}\", fillcolor=\"{2}\"];\n", k,
                   kernels[k].summary.schedule, ColourOf(k));
    for (const ValueId value : kernels[k].summary.nodes) {
      colours[value] += (colours[value].empty() ? "" : ":") + ColourOf(k);
    }
  }
  for (ValueId value = 0; value < drawing.values.size(); ++value) {
    const std::string& colour = colours[value];
    const char* style = colour.find(':') == std::string::npos ? "filled" : "striped";
    text += Format("  v{} [label=\"{}\", style={}, fillcolor=\"{}\"];\n", value,
                   drawing.values[value].label, style, colour.empty() ? "white" : colour);
    for (const ValueId operand : drawing.values[value].operands) {
      text += Format("  v{} -> v{};\n", operand, value);
    }
  }
  for (size_t i = 0; i < drawing.outputs.size(); ++i) {
    text += Format("  out{0} [shape=oval];\n  v{1} -> out{0};\n", i, drawing.outputs[i]);
  }
  return text + "}\n";
}

}  // namespace kiln
