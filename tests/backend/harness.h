#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include "kiln/codegen/ir/builder.h"
#include "kiln/codegen/plan_builder.h"
#include "kiln/runtime/array.h"

namespace kiln::testing {

using Values = std::vector<ir::Value>;
using LaneFunction = std::function<Values(const Values&)>;

// Arrays given to Map() hold a multiple of this many elements.
inline constexpr int64_t kBatch = 1024;

// Repeats the calling test for each CPU level and the GPU. It skips those that this machine
// lacks.
Target EachTarget();
// The lanes of f32 in the target's widest access.
inline int NativeLanes(const Target& target) { return target.vector_bytes() / 4; }

// One launch of `kernel`, whose arguments are the inputs and then the outputs, all of one length.
ScheduledProgram OneLaunch(ir::Kernel kernel, int64_t tasks, int64_t length,
                           std::span<const DType> inputs, std::span<const DType> outputs);
std::vector<Array> Run(ScheduledProgram program, const Target& target,
                       std::span<const Array> inputs);

// Applies `function` to each element, `lanes` at a time.
ScheduledProgram MapProgram(const Target& target, int lanes, int64_t length,
                            std::span<const DType> inputs, const LaneFunction& function);
std::vector<Array> Map(const Target& target, int lanes, const std::vector<Array>& inputs,
                       const LaneFunction& function);

Array MakeArray(DType dtype, int64_t length, const std::function<uint64_t(int64_t)>& bits);
uint64_t BitsAt(const Array& array, int64_t i);
// An element of any real or integer dtype.
long double NumberAt(const Array& array, int64_t i);
// The same bits, except that any NaN matches any NaN.
bool Identical(long double a, long double b);

// f32 or f64 operands: first every combination of special values, then numbers of all magnitudes.
std::vector<Array> SampleReals(DType dtype, int operands, int64_t length);
std::vector<Array> SampleIntegers(DType dtype, int operands, int64_t length);

}  // namespace kiln::testing
