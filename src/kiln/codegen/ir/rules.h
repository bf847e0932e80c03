#pragma once

#include <cstdint>

#include "kiln/codegen/ir/builder.h"

// What the builder does to each instruction, in this order, and to the finished kernel.
namespace kiln::ir {

// Checks an instruction against the types of its operands.
void CheckTypes(Builder& builder, const Instruction& instruction);

// An equal value that is cheaper or more canonical, or an absent one.
Value Simplify(Builder& builder, const Instruction& instruction);

// A software form of a conversion or rounding that the target lacks, or an absent value. Emitters
// therefore meet narrow floats only in conversions to and from f32 that the hardware has.
Value Legalize(Builder& builder, const Instruction& instruction);

// Also moves the instructions that have no operands to the front.
void RemoveDeadCode(Kernel& kernel);

// A number as a constant of `dtype`. Integers wrap; floats round as `cast` does.
uint64_t ConstantBits(DType dtype, const Number& number);

// Values that depend on nothing, and so belong to no region.
constexpr bool IsLeaf(Opcode opcode) { return opcode <= Opcode::kBlock; }
constexpr bool IsPure(Opcode opcode) { return opcode <= Opcode::kAnyLane; }

constexpr uint64_t AllOnes(DType dtype) {
  return dtype == kBool ? 1 : ~uint64_t{0} >> (64 - BitsOf(dtype));
}

// The layout of a narrow float.
struct NarrowFormat {
  int fraction_bits;
  int bias;
  int largest;   // The code of the largest finite value.
  int infinity;  // What an infinity converts to.
  int overflow;  // What a finite value that is too large converts to.
  int nan;
};

constexpr NarrowFormat FormatOf(DType dtype) {
  if (dtype == kF16) return {10, 15, 0x7bff, 0x7c00, 0x7c00, 0x7e00};
  if (dtype == kBF16) return {7, 127, 0x7f7f, 0x7f80, 0x7f80, 0x7fc0};
  if (dtype == kF8E5M2) return {2, 15, 0x7b, 0x7c, 0x7b, 0x7f};
  return {3, 7, 0x7e, 0x7e, 0x7e, 0x7f};
}

}  // namespace kiln::ir
