#pragma once

#include <array>
#include <complex>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "kiln/graph/event/subgroup.h"
#include "kiln/graph/graph.h"

namespace kiln {

enum class InstructionOp : uint8_t {
  kCached,
  kRealConstant,
  kComplexConstant,
  kParameter,
  kUnary,
  kBinary,
  kAdd,
  kMul,
  kComplex,
  kVector,
  kMatrix,
  kComponent,
  kMatrixElement,
  kMatMul,
  kMatVec,
  kDot,
  kSolve,
  kSolveRow,
  kSolveRowAdjointElement,
  kSubgroupReduce,
  kU32Constant,
  kU32Unary,
  kU32Binary,
  kCompare,
  kSelect,
  kToReal,
  kToU32,
};

enum class UnaryFn : uint8_t {
  kNeg,
  kReal,
  kImag,
  kConj,
  kNormSqr,
  kSqrt,
  kExp,
  kSin,
  kCos,
  kLog,
  kPowI,
};
inline constexpr auto kUnaryFnNames = std::to_array<std::string_view>(
    {"neg", "real", "imag", "conj", "norm_sqr", "sqrt", "exp", "sin", "cos", "log", "pow_i"});

enum class BinaryFn : uint8_t { kAdd, kSub, kMul, kDiv, kAtan2 };
inline constexpr auto kBinaryFnNames =
    std::to_array<std::string_view>({"add", "sub", "mul", "div", "atan2"});

enum class EventDependence : uint8_t {
  kInvariant,  // Computable once a launch.
  kEvent,
  kOperands,  // kEvent if any operand is.
};

// Defines one value of an event kernel from earlier ones. A field that the op does not have keeps
// the value given here.
struct KernelInstruction {
  InstructionOp op = InstructionOp::kRealConstant;
  std::vector<ValueId> arguments;  // In the order of InstructionInfo::operands.
  UnaryFn unary = UnaryFn::kNeg;
  BinaryFn binary = BinaryFn::kAdd;
  SubgroupReduceOp subgroup = SubgroupReduceOp::kAdd;
  std::complex<double> value;
  int32_t exponent = 0;
  uint32_t slot = 0;    // An input's number: `slot` or `row_slot`.
  uint32_t index = 0;   // Also the `value` of a u32 constant.
  uint32_t row = 0;     // `row` or `rows`.
  uint32_t col = 0;     // `col` or `cols`.
  uint32_t length = 0;  // `len` or `width`.
  Op function{};        // The `fn` of an op that has InstructionInfo::functions.

  std::string_view diagnostic_name() const;
  EventDependence event_dependence() const;
  std::span<const ValueId> operands() const { return arguments; }

  template <typename Visitor>
  void for_each_operand(Visitor&& visit) const {
    for (const ValueId operand : arguments) visit(operand);
  }
};

// One row an op. Reading, writing, checking and hashing instructions all follow it.
struct InstructionInfo {
  struct IntegerField {
    std::string_view name;
    uint32_t KernelInstruction::* member;
  };

  InstructionOp op;
  std::string_view diagnostic_name;
  std::string_view name;  // In files.
  EventDependence dependence;
  std::vector<std::string_view> operands;  // The fields that hold value numbers.
  bool variadic = false;                   // The one operand field is a list.
  std::vector<IntegerField> integers;
  std::vector<Op> functions;  // The elementwise ops of tensor graphs that its `fn` may name.

  // Throws kInvalid, listing the names, if none of `functions` has this one.
  Op FunctionNamed(std::string_view fn) const;
};

std::span<const InstructionInfo> InstructionInfos();
const InstructionInfo& InfoOf(InstructionOp op);
// Throws kInvalid, listing the names, if no op has this one.
const InstructionInfo& InstructionNamed(std::string_view name);

}  // namespace kiln
