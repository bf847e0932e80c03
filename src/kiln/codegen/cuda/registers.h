#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/codegen/ir/ir.h"

// How IR values are spelled in CUDA C++. Every integer is held unsigned, so that arithmetic wraps.
// One narrower than 32 bits is extended by its signedness, and a narrow float with zeros.
namespace kiln::cuda {

// C++ expressions without side effects, which bind as tightly as a cast.
using Expressions = std::vector<std::string>;

struct Registers {
  ir::Type type;
  Expressions parts;
  bool packed = false;  // The parts are 32-bit words, with several lanes each, rather than lanes.

  std::string Lane(int lane) const;
  Expressions Lanes() const;
  // The value's bytes. Bits past its end are unspecified.
  Expressions Words() const;
  static Registers FromWords(ir::Type type, const Expressions& words);

  // The dtype of a register that holds one part.
  DType PartType() const { return packed ? kU32 : type.dtype; }
};

constexpr bool IsSubword(DType dtype) { return dtype != kBool && SizeOf(dtype) < 4; }

std::string_view CType(DType dtype);
// The letter that passes a register of `dtype` to inline PTX.
std::string_view Constraint(DType dtype);
std::string Literal(DType dtype, uint64_t bits);

// An integer as the C++ type that compares, divides and converts it rightly.
std::string AsNumber(DType dtype, const std::string& lane);
// Keeps the bits of an integer expression that `dtype` has, and extends them.
std::string Wrap(DType dtype, const std::string& expression);

}  // namespace kiln::cuda
