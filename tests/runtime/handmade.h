#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cstdint>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/runtime/kernel.h"

namespace kiln::test {

using Catch::Matchers::ContainsSubstring;
using Kind = Argument::Kind;

// Plans made by hand, so that these tests need no compiler. The only machine code is
// `jmp [rdi]`: a step's first argument is the C++ function to run.
class Handmade {
 public:
  explicit Handmade(uint32_t symbol_count) {
    artifact.host = {.bytes = "\xff\x27", .entries = {0}};
    plan.symbol_count = symbol_count;
    plan.scratch_bytes = zero_ = Constant(0);
  }

  Slot Apply(Formula::Op op, int64_t a, int64_t b = 0) {
    plan.formulas.push_back({op, a, b});
    return plan.symbol_count + plan.formulas.size() - 1;
  }
  Slot Constant(int64_t value) { return Apply(Formula::Op::kConstant, value); }

  Step& Launch(HostKernel function, Slot tasks, std::vector<Argument> arguments) {
    arguments.insert(arguments.begin(),
                     {Kind::kSlot, Constant(reinterpret_cast<int64_t>(function))});
    return plan.steps.emplace_back(Step{Step::Kind::kLaunch, tasks, 0, arguments, 0, zero_, zero_});
  }

  Artifact artifact;
  Plan& plan = artifact.plan;

 private:
  Slot zero_;
};

// y = scale * x reversed, for x of shape [n]. It is wrong in place, and faults if misaligned.
inline Artifact Reversal(uint32_t alignment = 4) {
  const HostKernel reverse = [](const uint64_t* words, int64_t first, int64_t last, void*) {
    const auto* x = reinterpret_cast<const int32_t*>(words[1]);
    auto* y = reinterpret_cast<int32_t*>(words[2]);
    if ((words[1] | words[2]) % words[5] != 0) *reinterpret_cast<uint32_t*>(words[6]) = 1;
    for (int64_t i = first; i < last; ++i)
      y[i] = x[words[3] - 1 - i] * static_cast<int8_t>(words[4]);
  };
  Handmade made(1);
  made.plan.inputs = made.plan.outputs = {{.dtype = kI32, .shape = {0}, .alignment = alignment}};
  made.plan.scalar_count = 1;
  made.plan.scalars = {{0, kI8}};
  made.plan.faults = {"misaligned"};
  const Slot bytes = made.Apply(Formula::Op::kMul, 0, made.Constant(8));
  made.Launch(reverse, 0,
              {{Kind::kInput, 0},
               {Kind::kOutput, 0},
               {Kind::kSlot, 0},
               {Kind::kScalar, 0},
               {Kind::kSlot, made.Constant(alignment)},
               {Kind::kFault, 0}})
      .work = bytes;
  return made.artifact;
}

// A view of 32-bit integers that holds its own extent.
struct Ints {
  Ints(const int32_t* data, int64_t count)
      : extent(count), view(DenseTensor(data, kI32, {&extent, 1})) {}
  explicit Ints(const std::vector<int32_t>& values) : Ints(values.data(), std::ssize(values)) {}
  Ints(const Ints&) = delete;
  operator std::span<const DLTensor>() const { return {&view, 1}; }

  int64_t extent;
  DLTensor view;
};

inline const std::vector<Number> kTimesOne = {int64_t{1}};

}  // namespace kiln::test
