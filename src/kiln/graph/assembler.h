#pragma once

#include <deque>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "kiln/graph/attribute_spec.h"
#include "kiln/graph/graph.h"
#include "kiln/graph/symbol_table.h"

namespace kiln {

// The one way to a valid Graph: readers, the builder and gradients all add their values here. Each
// is checked as it comes, and kInvalid is thrown without a place, which the caller knows better.
//
// Values are numbered as they are added. If all inputs come first, the graph keeps those numbers.
// A value with an empty name is given a free one at the end.
class GraphAssembler {
 public:
  SymbolTable& symbols() { return symbols_; }

  ValueId AddInput(Input input);
  ValueId AddNode(Op op, std::vector<ValueId> operands, const AttributeSpec& spec = {});
  // Names a value that has no name yet.
  void SetName(ValueId value, const std::string& name);
  // `value` under this name: itself if it has none yet, else a copy that costs nothing.
  ValueId Named(ValueId value, const std::string& name);
  // Keeps what some node, since dropped, demanded of a launch.
  void AddDemands(const LaunchDemands& demands);

  std::optional<ValueId> Find(const std::string& name) const;
  size_t size() const { return values_.size(); }
  // An input appears as a node with only a name and a type. References stay valid until Finish.
  const Node& At(ValueId value) const { return Checked(value).node; }
  const TensorType& TypeOf(ValueId value) const { return At(value).type; }
  bool InBody(ValueId value) const { return Checked(value).in_body; }

  Graph Finish(const std::vector<ValueId>& outputs) &&;

 private:
  struct Value {
    Node node;
    std::optional<Shape> strides;  // Set for inputs alone.
    bool in_body = false;
    ValueId walked_by = 0;  // The last scan whose body was searched through this value.

    bool Is(Op op) const { return !strides && node.op == op; }
  };

  const Value& Checked(ValueId value) const;
  void CheckScanBody(const Node& scan);
  void CheckPlaceholder(ValueId placeholder, const Node& scan) const;
  TensorType ViewType(const Node& view) const;
  std::string Show(ValueId value) const;

  SymbolTable symbols_;
  std::deque<Value> values_;
  std::unordered_map<std::string, ValueId> names_;
  LaunchDemands demands_;
  size_t node_count_ = 0;
  size_t body_work_ = 0;
  ValueId walks_ = 0;
};

// An assembler that holds `graph`'s inputs and nodes under the same numbers and names. Of the
// graph's demands it has only those that these nodes make.
GraphAssembler Reassemble(const Graph& graph);

}  // namespace kiln
