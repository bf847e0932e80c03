#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/graph/attribute_spec.h"
#include "kiln/graph/graph.h"
#include "kiln/graph/symbol_table.h"

namespace kiln {

// Applies one op's rules to one node: it fills in the node's attributes and type, and lists the
// bounds that only a launch can check. GraphAssembler has the rules that span several nodes.
class NodeChecker {
 public:
  // `node` has its op and operands, and `operands` are the values that those name.
  NodeChecker(Node& node, const AttributeSpec& spec, std::span<const Node* const> operands,
              const SymbolTable& symbols)
      : node_(node), spec_(spec), operands_(operands), symbols_(symbols) {}

  std::vector<LaunchDemands::Bound> Check() &&;

 private:
  // node_checker.cc: what the op table decides.
  void CheckArity() const;
  void CheckPresence() const;
  void CopyAttributes();
  DType InferDType() const;
  DType DataDType() const;
  void CheckDTypeRules() const;
  void CheckNumbers();
  void RequireMask(size_t operand) const;

  // shape_rules.cc.
  Shape InferShape();
  Shape ElementwiseShape() const;
  Shape FoldShape(std::vector<int> axes, bool keepdim);
  Shape FoldToShape();
  Shape MatMulShape() const;
  Shape GroupedMatMulShape();
  Shape ScaledMatMulShape() const;
  Shape SoftmaxShape() const;
  Shape PermuteShape();
  Shape ReshapeShape();
  Shape SliceShape();
  Shape ConcatShape();
  Shape PadShape();
  Shape UnfoldShape();
  Shape IndexedShape();
  Shape TopKShape();
  Shape ScanShape();

  int ResolveAxis(int64_t axis, size_t rank, std::string_view field) const;
  std::vector<int> ResolveAxes(std::span<const int64_t> axes, std::string_view field) const;
  std::vector<int> AxesOrAll() const;
  int Axis();
  void RequireRank(size_t operand, size_t least) const;
  void RequireBroadcast(const Shape& from, const Shape& to, std::string_view what) const;
  void RequireMatchOffAxis(size_t operand, int axis) const;
  Shape Broadcast(std::span<const Extent> a, std::span<const Extent> b) const;
  Extent NonNegative(const Extent& extent, std::string_view field);
  Shape NonNegative(Shape shape);
  // False if `extent` is a negative constant. A symbolic one is left for the launch to check.
  bool Demand(const Extent& extent, const char* reason);

  const Shape& ShapeOf(size_t operand) const { return operands_[operand]->type.shape; }
  DType DTypeOf(size_t operand) const { return operands_[operand]->type.dtype; }
  std::string Show(const Extent& extent) const { return extent.ToString(symbols_.names()); }
  std::string Show(std::span<const Extent> shape) const {
    return ToString(shape, symbols_.names());
  }
  std::string ShowOperand(size_t operand) const;

  Node& node_;
  const AttributeSpec& spec_;
  std::span<const Node* const> operands_;
  const SymbolTable& symbols_;
  std::vector<LaunchDemands::Bound> bounds_;
};

inline constexpr const char* kNegativeExtent = "an extent is negative";

// These throw kInvalid if the rank, or a constant element count, is past its limit.
void CheckRank(size_t rank);
void CheckShapeLimits(const Shape& shape);

}  // namespace kiln
