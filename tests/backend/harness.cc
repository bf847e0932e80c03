#include "tests/backend/harness.h"

#include <array>
#include <bit>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>

#include "kiln/base/error.h"
#include "kiln/graph/float_format.h"
#include "kiln/jit/compile_kernels.h"

namespace kiln::testing {
namespace {

constexpr int kThreads = 16;

template <typename T>
std::vector<T> SpecialValues(bool few) {
  using Limits = std::numeric_limits<T>;
  std::vector<T> values = {0, 1, Limits::infinity()};
  if (!few) {
    values.insert(values.end(),
                  {0.5, 1.5, 2, 2.5, 3, Limits::max(), Limits::min(), Limits::denorm_min(),
                   1 / Limits::epsilon(), 1 / Limits::epsilon() + 1, std::nextafter(T{0.5}, T{0})});
    for (const T edge : {std::log(Limits::max()), std::log(Limits::min())}) {
      values.insert(values.end(),
                    {edge, std::nextafter(edge, T{0}), std::nextafter(edge, 2 * edge)});
    }
  }
  for (size_t i = 0, count = values.size(); i < count; ++i) values.push_back(-values[i]);
  values.push_back(Limits::quiet_NaN());
  return values;
}

template <typename T, typename Bits>
T RandomReal(std::mt19937_64& random) {
  const double unit = std::uniform_real_distribution(-1.0, 1.0)(random);
  const int choice = static_cast<int>(random() % 20);
  switch (random() % 8) {
    case 0:
      return std::bit_cast<T>(static_cast<Bits>(random()));
    case 1:
      return std::ldexp(unit, 2 * choice - 16);
    case 2:
      return 1 + std::ldexp(unit, -choice);
    case 3:  // Beside a zero of the sine or the cosine.
      return std::round(std::ldexp(unit, choice + 2)) * std::numbers::pi_v<long double> / 2;
    case 4:
      return unit * std::log(std::numeric_limits<T>::max()) * 1.1;
    case 5:
      return std::round(unit * 40) / 2;
    default:
      return unit * 6;
  }
}

// Operand `operand` of the i-th combination of `special` values, or else a random one.
template <typename T>
T Sample(const std::vector<T>& special, int operands, int operand, int64_t i, T random) {
  const auto count = std::ssize(special);
  if (i >= std::pow(count, operands)) return random;
  return special[i / static_cast<int64_t>(std::pow(count, operand)) % count];
}

template <typename T, typename Bits>
std::vector<Array> SampleRealsAs(DType dtype, int operands, int64_t length) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): tests must repeat.
  const std::vector<T> special = SpecialValues<T>(/*few=*/operands > 2);
  std::vector<Array> arrays;
  arrays.reserve(operands);
  for (int operand = 0; operand < operands; ++operand) {
    arrays.push_back(MakeArray(dtype, length, [&](int64_t i) {
      return std::bit_cast<Bits>(
          Sample(special, operands, operand, i, RandomReal<T, Bits>(random)));
    }));
  }
  return arrays;
}

}  // namespace

Target EachTarget() {
  const int level = GENERATE(1, 2, 3, 4, 0);
  if (level > Target::Host().level) SKIP("this CPU lacks level " << level);
  if (level > 0) return {Target::Kind::kHost, level, Target::Host().architecture};
  try {
    return ResolveTarget("cuda");
  } catch (const Error& error) {
    SKIP(error.what());
  }
  return {};
}

ScheduledProgram OneLaunch(ir::Kernel kernel, int64_t tasks, int64_t length,
                           std::span<const DType> inputs, std::span<const DType> outputs) {
  enum : Slot { kZero, kTasks, kLength };
  Plan plan{.formulas = {{.a = 0}, {.a = tasks}, {.a = length}}, .steps = {{.count = kTasks}}};
  const auto add = [&](std::span<const DType> dtypes, Argument::Kind kind, auto& specs) {
    for (const DType dtype : dtypes) {
      plan.steps[0].arguments.push_back({kind, static_cast<uint32_t>(specs.size())});
      specs.push_back({.dtype = dtype, .shape = {kLength}, .alignment = 64});
    }
  };
  add(inputs, Argument::Kind::kInput, plan.inputs);
  add(outputs, Argument::Kind::kOutput, plan.outputs);
  return {std::move(plan), {std::move(kernel)}};
}

std::vector<Array> Run(ScheduledProgram program, const Target& target,
                       std::span<const Array> inputs) {
  return RunOnArrays(Kernel(CompileScheduled(std::move(program), target)), inputs);
}

ScheduledProgram MapProgram(const Target& target, int lanes, int64_t length,
                            std::span<const DType> inputs, const LaneFunction& function) {
  ir::Builder builder(target);
  std::vector<DType> outputs;
  int arguments = 0;
  const auto body = [&](ir::Value task) {
    const auto bind = [&](DType dtype) {
      return builder.Declare({.dtype = dtype, .argument = arguments++});
    };
    const auto aligned = [&](DType dtype) {
      return ir::Access{.alignment = std::min(SizeOf(dtype) * lanes, 64)};
    };
    Values loaded;
    for (const DType dtype : inputs) {
      loaded.push_back(builder.Load(bind(dtype), task * lanes, lanes, aligned(dtype)));
    }
    for (const ir::Value result : function(loaded)) {
      outputs.push_back(result.dtype() == kBool ? kU8 : result.dtype());
      builder.Store(bind(result.dtype()), task * lanes, Splat(result, lanes),
                    aligned(result.dtype()));
    }
  };
  if (target.is_cuda()) {
    body(builder.Block() * kThreads + builder.Thread());
  } else {
    builder.For(builder.FirstTask(), builder.LastTask(), 1, body);
  }
  const int64_t tasks = length / lanes / (target.is_cuda() ? kThreads : 1);
  return OneLaunch(builder.Finish(arguments, {.threads = kThreads}), tasks, length, inputs,
                   outputs);
}

std::vector<Array> Map(const Target& target, int lanes, const std::vector<Array>& inputs,
                       const LaneFunction& function) {
  std::vector<DType> dtypes;
  dtypes.reserve(inputs.size());
  for (const Array& input : inputs) dtypes.push_back(input.dtype());
  return Run(MapProgram(target, lanes, inputs[0].shape()[0], dtypes, function), target, inputs);
}

Array MakeArray(DType dtype, int64_t length, const std::function<uint64_t(int64_t)>& bits) {
  Array array(dtype, std::array{length});
  for (int64_t i = 0; i < length; ++i) {
    const uint64_t element = bits(i);
    std::memcpy(&array.bytes()[i * SizeOf(dtype)], &element, SizeOf(dtype));
  }
  return array;
}

uint64_t BitsAt(const Array& array, int64_t i) {
  if (SizeOf(array.dtype()) == 8) return array.elements<uint64_t>()[i];
  if (SizeOf(array.dtype()) == 4) return array.elements<uint32_t>()[i];
  return SizeOf(array.dtype()) == 2 ? array.elements<uint16_t>()[i] : array.elements<uint8_t>()[i];
}

long double NumberAt(const Array& array, int64_t i) {
  const DType dtype = array.dtype();
  const uint64_t bits = BitsAt(array, i);
  if (dtype == kF32) return array.elements<float>()[i];
  if (IsFloat(dtype)) return DecodeFloatBits(bits, dtype);
  if (IsUnsigned(dtype)) return bits;
  return static_cast<int64_t>(bits << (64 - BitsOf(dtype))) >> (64 - BitsOf(dtype));
}

bool Identical(long double a, long double b) {
  return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b);
}

std::vector<Array> SampleReals(DType dtype, int operands, int64_t length) {
  return dtype == kF32 ? SampleRealsAs<float, uint32_t>(dtype, operands, length)
                       : SampleRealsAs<double, uint64_t>(dtype, operands, length);
}

std::vector<Array> SampleIntegers(DType dtype, int operands, int64_t length) {
  const uint64_t width = BitsOf(dtype);
  const uint64_t top = uint64_t{1} << (width - 1);
  const std::vector<uint64_t> special = {0, 1, 2, 7, ~0UL, ~6UL, width - 1, width, top, top - 1};
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): tests must repeat.
  std::vector<Array> arrays;
  arrays.reserve(operands);
  for (int operand = 0; operand < operands; ++operand) {
    arrays.push_back(MakeArray(dtype, length, [&](int64_t i) {
      const auto number = static_cast<int64_t>(random());
      return Sample<uint64_t>(special, operands, operand, i, number >> (63 - random() % width));
    }));
  }
  return arrays;
}

}  // namespace kiln::testing
