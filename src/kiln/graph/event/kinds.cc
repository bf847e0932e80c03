#include <array>
#include <bit>

#include "kiln/base/error.h"
#include "kiln/graph/event/event_kernel.h"
#include "kiln/graph/size_limits.h"

namespace kiln {
namespace {

using Form = ValueKind::Form;

ValueKind ArrayKind(Form form, int64_t rows, int64_t cols) {
  if (rows <= 0 || cols <= 0) Invalid("a vector or matrix needs at least one element");
  if (rows > kMaxEventValueSize || cols > kMaxEventValueSize / rows) {
    Invalid("a vector or matrix holds at most {} elements, not {} by {}", kMaxEventValueSize, rows,
            cols);
  }
  return {form, static_cast<uint32_t>(rows), static_cast<uint32_t>(cols)};
}

class KindInference {
 public:
  KindInference(const KernelInstruction& instruction, std::span<const ValueKind> earlier,
                std::span<const Input> inputs)
      : instruction_(instruction), earlier_(earlier), inputs_(inputs) {}

  ValueKind Infer() const {
    CheckOperands();
    switch (instruction_.op) {
      case InstructionOp::kCached:
        return Slot();
      case InstructionOp::kRealConstant:
        return {Form::kReal};
      case InstructionOp::kParameter:
        if (instruction_.index >= kMaxScalars) {
          Invalid("index {} is past the limit of {} parameters", instruction_.index, kMaxScalars);
        }
        return {Form::kReal};
      case InstructionOp::kComplexConstant:
        return {instruction_.value.imag() == 0 ? Form::kReal : Form::kComplex};
      case InstructionOp::kUnary:
        return Unary();
      case InstructionOp::kBinary:
        return instruction_.binary == BinaryFn::kAtan2 ? From(Form::kReal, Form::kReal) : Join();
      case InstructionOp::kAdd:
      case InstructionOp::kMul:
        return Join();
      case InstructionOp::kComplex:
        return From(Form::kReal, Form::kComplex);
      case InstructionOp::kVector:
        return FromElements(ArrayKind(Form::kVector, std::ssize(instruction_.arguments), 1));
      case InstructionOp::kMatrix:
        return FromElements(ArrayKind(Form::kMatrix, instruction_.row, instruction_.col));
      case InstructionOp::kComponent:
        CheckIndex("index", instruction_.index, Operand(0, Form::kVector).rows);
        return {Form::kComplex};
      case InstructionOp::kMatrixElement:
        CheckIndex("row", instruction_.row, Operand(0, Form::kMatrix).rows);
        CheckIndex("col", instruction_.col, Operand(0).cols);
        return {Form::kComplex};
      case InstructionOp::kMatMul:
        return Product(Form::kMatrix);
      case InstructionOp::kMatVec:
        return Product(Form::kVector);
      case InstructionOp::kDot:
        CheckFit(Operand(0, Form::kVector) == Operand(1, Form::kVector));
        return {Form::kComplex};
      case InstructionOp::kSolve:
        if (Operand(0, Form::kMatrix).rows != Operand(0).cols) {
          Invalid("needs a square matrix, not a {}", Operand(0).ToString());
        }
        return Product(Form::kVector);
      case InstructionOp::kSolveRow:
        return WithRow(instruction_.arguments.size());
      case InstructionOp::kSolveRowAdjointElement:
        CheckIndex("index", instruction_.index, instruction_.length);
        return WithRow(instruction_.length);
      case InstructionOp::kSubgroupReduce:
        return Subgroup();
      case InstructionOp::kU32Constant:
      case InstructionOp::kU32Unary:
      case InstructionOp::kU32Binary:
        return From(Form::kU32, Form::kU32);
      case InstructionOp::kCompare:
        if (Operand(0).IsComplex()) Reject(0, "a real or a u32");
        return From(Operand(0).form, Form::kU32);
      case InstructionOp::kSelect:
        Operand(0, Form::kU32);
        return Operand(1).form == Form::kU32 ? Operand(2, Form::kU32) : Join(1);
      case InstructionOp::kToReal:
        return From(Form::kU32, Form::kReal);
      case InstructionOp::kToU32:
        return From(Form::kReal, Form::kU32);
    }
    Bug("unknown instruction");
  }

 private:
  void CheckOperands() const {
    const InstructionInfo& info = InfoOf(instruction_.op);
    const size_t count = instruction_.arguments.size();
    if (info.variadic && count == 0) Invalid("'{}' is empty", info.operands[0]);
    if (!info.variadic && count != info.operands.size()) {
      Invalid("takes {} operands, not {}", info.operands.size(), count);
    }
    if (!info.functions.empty()) info.FunctionNamed(NameOf(instruction_.function));
    instruction_.for_each_operand([&](ValueId operand) {
      if (operand >= earlier_.size()) Invalid("operand {} is not an earlier value", operand);
    });
  }

  ValueKind Operand(size_t position) const { return earlier_[instruction_.arguments[position]]; }

  [[noreturn]] void Reject(size_t position, std::string_view wanted) const {
    Invalid("needs {}, but value {} is a {}", wanted, instruction_.arguments[position],
            Operand(position).ToString());
  }

  ValueKind Operand(size_t position, Form form) const {
    constexpr std::array kNames = {"a real", "a complex", "a vector", "a matrix", "a u32"};
    if (Operand(position).form != form) Reject(position, kNames[static_cast<size_t>(form)]);
    return Operand(position);
  }

  static void CheckIndex(std::string_view field, uint32_t index, uint32_t size) {
    if (index >= size) Invalid("{} {} is not below {}", field, index, size);
  }

  void CheckFit(bool fits) const {
    if (!fits) Invalid("a {} does not fit a {}", Operand(0).ToString(), Operand(1).ToString());
  }

  ValueKind Slot() const {
    if (instruction_.slot >= inputs_.size()) {
      Invalid("slot {} is out of range for {} inputs", instruction_.slot, inputs_.size());
    }
    return KindOf(inputs_[instruction_.slot]);
  }

  ValueKind Join(size_t first = 0) const {
    ValueKind joined{Form::kReal};
    for (size_t i = first; i < instruction_.arguments.size(); ++i) {
      if (!Operand(i).IsScalar()) Reject(i, "a real or complex scalar");
      if (Operand(i).IsComplex()) joined.form = Form::kComplex;
    }
    return joined;
  }

  ValueKind Unary() const {
    const ValueKind input = Join();
    const UnaryFn fn = instruction_.unary;
    const bool projects = fn == UnaryFn::kReal || fn == UnaryFn::kImag || fn == UnaryFn::kNormSqr;
    return projects ? ValueKind{Form::kReal} : input;
  }

  ValueKind From(Form operands, Form result) const {
    for (size_t i = 0; i < instruction_.arguments.size(); ++i) Operand(i, operands);
    return {result};
  }

  ValueKind FromElements(const ValueKind& result) const {
    Join();
    if (result.size() != std::ssize(instruction_.arguments)) {
      Invalid("a {} needs {} elements, not {}", result.ToString(), result.size(),
              instruction_.arguments.size());
    }
    return result;
  }

  ValueKind Product(Form form) const {
    const ValueKind lhs = Operand(0, Form::kMatrix);
    const ValueKind rhs = Operand(1, form);
    CheckFit(lhs.cols == rhs.rows);
    return ArrayKind(form, lhs.rows, rhs.cols);
  }

  ValueKind WithRow(size_t length) const {
    Join();
    const ValueKind row = Slot();
    if (row.form != Form::kVector || row.rows != length) {
      Invalid("row_slot {} must be a vector({}), but is a {}", instruction_.slot, length,
              row.ToString());
    }
    return {Form::kComplex};
  }

  ValueKind Subgroup() const {
    const uint32_t width = instruction_.length;
    if (!std::has_single_bit(width) || width > kMaxSubgroupWidth) {
      Invalid("width is {}; it must be 1, 2, 4, 8, 16 or 32", width);
    }
    if (Operand(0).IsComplex()) Reject(0, "a real or a u32");
    const SubgroupReduceInfo& info = InfoOf(instruction_.subgroup);
    if (info.bitwise && Operand(0).form != Form::kU32) {
      Reject(0, Format("a u32 for '{}'", info.name));
    }
    return Operand(0);
  }

  const KernelInstruction& instruction_;
  std::span<const ValueKind> earlier_;
  std::span<const Input> inputs_;
};

}  // namespace

std::string ValueKind::ToString() const {
  if (form == Form::kVector) return Format("vector({})", rows);
  if (form == Form::kMatrix) return Format("matrix({},{})", rows, cols);
  if (form == Form::kU32) return "u32";
  return form == Form::kReal ? "real" : "complex";
}

ValueKind KindOf(const Input& input) {
  const auto& [dtype, shape] = input.type;
  if (ComponentType(dtype) != kF32 && ComponentType(dtype) != kF64 && dtype != kU32) {
    Invalid("dtype is {}; an event input is f32, f64, c64, c128 or u32", NameOf(dtype));
  }
  if (shape.empty() || shape.size() > 3) {
    Invalid("rank is {}; an event input is [N], [N, n] or [N, rows, cols]", shape.size());
  }
  if (shape.size() == 1) {
    if (dtype == kU32) return {Form::kU32};
    return {IsComplex(dtype) ? Form::kComplex : Form::kReal};
  }
  if (dtype == kU32) Invalid("a u32 input has one value an event, so its shape is [N]");
  if (!shape[1].IsConstant() || !shape.back().IsConstant()) {
    Invalid("only the first extent may be a symbol");
  }
  if (shape.size() == 2) return ArrayKind(Form::kVector, shape[1].constant(), 1);
  return ArrayKind(Form::kMatrix, shape[1].constant(), shape[2].constant());
}

ValueKind InferKind(const KernelInstruction& instruction, std::span<const ValueKind> earlier,
                    std::span<const Input> inputs) {
  return KindInference(instruction, earlier, inputs).Infer();
}

}  // namespace kiln
