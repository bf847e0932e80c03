#pragma once

#include <map>
#include <vector>

#include "kiln/codegen/lower/graph_facts.h"
#include "kiln/codegen/lower/lowering.h"

namespace kiln {

// Walks a graph, lowers each node, and decides which values go to memory.
class GraphLowering {
 public:
  GraphLowering(const Graph& graph, Terms& terms, PlanBuilder& plan);

  // Gives the stages that compute the outputs. The plan has the inputs and outputs declared.
  std::vector<Section> Run();

  // For a scan, which lowers its body in more than one way. With `eagerly_inline`, only a value
  // past the size cap goes to memory.
  void Lower(ValueId value, bool eagerly_inline = false);

  const Graph& graph;
  const GraphFacts facts;
  Lowering lowering;
  std::vector<Tensor> tensors;  // By ValueId.

 private:
  Tensor LowerNode(ValueId value);
  Tensor LowerScanOrView(ValueId value);

  std::map<ValueId, std::vector<Tensor>> scan_slots_;
};

// A scan's slots: its stacked ys, and then its last carries.
std::vector<Tensor> LowerRecurrence(GraphLowering& graph, ValueId scan);
Tensor LowerMatMul(GraphLowering& graph, ValueId product);

}  // namespace kiln
