#pragma once

#include "kiln/base/extent.h"
#include "kiln/graph/program.h"

namespace kiln {
namespace v1 {
class Extent;
class Program;
}  // namespace v1

// Checks the message as a file would be checked, and throws kInvalid if it breaks a rule.
Program FromProto(const v1::Program& message);
// Loses nothing: strides, repeated outputs and launch demands come back from FromProto.
void ToProto(const Program& program, v1::Program* message);

// Throws kInvalid unless every symbol's number is below `symbol_count`.
Extent FromProto(const v1::Extent& message, size_t symbol_count);
void ToProto(const Extent& extent, v1::Extent* message);

}  // namespace kiln
