#include "kiln/graph/event/instruction.h"

#include "kiln/graph/attribute_spec.h"

namespace kiln {

std::span<const InstructionInfo> InstructionInfos() {
  using enum InstructionOp;
  using enum EventDependence;
  using I = KernelInstruction;
  constexpr bool kList = true;
  // clang-format off
  static const std::vector<InstructionInfo> kInfos = {
      {kCached, "Cached", "cached", kEvent, {}, false, {{"slot", &I::slot}}},
      {kRealConstant, "RealConstant", "real_constant", kInvariant},
      {kComplexConstant, "ComplexConstant", "complex_constant", kInvariant},
      {kParameter, "Parameter", "parameter", kInvariant, {}, false, {{"index", &I::index}}},
      {kUnary, "Unary", "unary", kOperands, {"input"}},
      {kBinary, "Binary", "binary", kOperands, {"lhs", "rhs"}},
      {kAdd, "Add", "add", kOperands, {"terms"}, kList},
      {kMul, "Mul", "mul", kOperands, {"factors"}, kList},
      {kComplex, "Complex", "complex", kOperands, {"re", "im"}},
      {kVector, "Vector", "vector", kOperands, {"elements"}, kList},
      {kMatrix, "Matrix", "matrix", kOperands, {"elements"}, kList,
       {{"rows", &I::row}, {"cols", &I::col}}},
      {kComponent, "Component", "component", kOperands, {"input"}, false, {{"index", &I::index}}},
      {kMatrixElement, "MatrixElement", "matrix_element", kOperands, {"input"}, false,
       {{"row", &I::row}, {"col", &I::col}}},
      {kMatMul, "MatMul", "mat_mul", kOperands, {"lhs", "rhs"}},
      {kMatVec, "MatVec", "mat_vec", kOperands, {"matrix", "vector"}},
      {kDot, "Dot", "dot", kOperands, {"lhs", "rhs"}},
      {kSolve, "Solve", "solve", kOperands, {"matrix", "rhs"}},
      {kSolveRow, "SolveRow", "solve_row", kEvent, {"rhs"}, kList, {{"row_slot", &I::slot}}},
      {kSolveRowAdjointElement, "SolveRowAdjointElement", "solve_row_adjoint_element", kEvent,
       {"adjoint"}, false, {{"row_slot", &I::slot}, {"index", &I::index}, {"len", &I::length}}},
      {kSubgroupReduce, "SubgroupReduce", "subgroup_reduce", kEvent, {"input"}, false,
       {{"width", &I::length}}},
      {kU32Constant, "U32Constant", "u32_constant", kInvariant, {}, false, {{"value", &I::index}}},
      {kU32Unary, "U32Unary", "u32_unary", kOperands, {"input"}, false, {},
       {Op::kBitNot, Op::kPopcount, Op::kClz, Op::kCtz}},
      {kU32Binary, "U32Binary", "u32_binary", kOperands, {"lhs", "rhs"}, false, {},
       {Op::kAdd, Op::kSub, Op::kMul, Op::kDiv, Op::kRem, Op::kMinimum, Op::kMaximum, Op::kBitAnd,
        Op::kBitOr, Op::kBitXor, Op::kShl, Op::kShr}},
      {kCompare, "Compare", "compare", kOperands, {"lhs", "rhs"}, false, {},
       {Op::kEqual, Op::kNe, Op::kLt, Op::kLe, Op::kGt, Op::kGe}},
      {kSelect, "Select", "select", kOperands, {"condition", "then", "otherwise"}},
      {kToReal, "ToReal", "to_real", kOperands, {"input"}},
      {kToU32, "ToU32", "to_u32", kOperands, {"input"}},
  };
  // clang-format on
  return kInfos;
}

const InstructionInfo& InfoOf(InstructionOp op) {
  return InstructionInfos()[static_cast<size_t>(op)];
}

const InstructionInfo& InstructionNamed(std::string_view name) {
  static const std::vector<std::string_view> kNames = [] {
    std::vector<std::string_view> names;
    for (const InstructionInfo& info : InstructionInfos()) names.push_back(info.name);
    return names;
  }();
  return InstructionInfos()[FindWord(name, kNames)];
}

Op InstructionInfo::FunctionNamed(std::string_view fn) const {
  std::vector<std::string_view> names;
  names.reserve(functions.size());
  for (const Op function : functions) names.push_back(NameOf(function));
  return functions[FindWord(fn, names)];
}

std::string_view KernelInstruction::diagnostic_name() const { return InfoOf(op).diagnostic_name; }

EventDependence KernelInstruction::event_dependence() const { return InfoOf(op).dependence; }

}  // namespace kiln
