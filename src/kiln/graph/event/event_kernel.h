#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/graph/event/instruction.h"
#include "kiln/graph/graph.h"

namespace kiln {

inline constexpr int64_t kMaxEventValueSize =
    int64_t{256} * 256;  // Elements of a vector or matrix.

// What one event's value is. The elements of vectors and matrices are complex.
struct ValueKind {
  enum class Form : uint8_t { kReal, kComplex, kVector, kMatrix, kU32 };

  Form form = Form::kReal;
  uint32_t rows = 1;  // A vector's length.
  uint32_t cols = 1;

  bool IsScalar() const { return form == Form::kReal || form == Form::kComplex; }
  bool IsComplex() const { return form != Form::kReal && form != Form::kU32; }
  int64_t size() const { return int64_t{rows} * cols; }
  std::string ToString() const;
  bool operator==(const ValueKind&) const = default;
};

enum class EventReduce : uint8_t { kNone, kSum, kPositiveSum, kNll };
inline constexpr auto kEventReduceNames =
    std::to_array<std::string_view>({"none", "sum", "positive_sum", "nll"});

struct EventOutput {
  std::string name;
  ValueId value = 0;
  EventReduce reduce = EventReduce::kNone;
  std::optional<uint32_t> weights;  // An input's number.
  std::vector<uint32_t> gradient;   // Parameter indices. Empty asks for the value itself.
};

// A program that is evaluated at each of many events. Instruction i defines value i. Whatever makes
// one fills in the fields down to `outputs`, and then calls Check().
struct EventKernel {
  DType precision = kF64;
  std::vector<std::string> symbols;  // The number of events unless it is fixed, and free strides.
  std::vector<Input> inputs;
  std::vector<KernelInstruction> instructions;
  std::vector<EventOutput> outputs;

  std::vector<ValueKind> kinds;  // By value.
  LaunchDemands demands;         // `scalar_count` counts the parameters, even unused ones.

  Extent EventCount() const { return inputs.empty() ? Extent(1) : inputs[0].type.shape[0]; }
  TensorType TypeOf(const EventOutput& output) const;
};

// Infers `kinds` and `demands`, or throws kInvalid.
void Check(EventKernel& kernel);

// The kind of one event's entry of an input, or throws kInvalid.
ValueKind KindOf(const Input& input);
// The kind that `instruction` gives after values of the kinds `earlier`, or throws kInvalid.
ValueKind InferKind(const KernelInstruction& instruction, std::span<const ValueKind> earlier,
                    std::span<const Input> inputs);

std::string ToJson(const EventKernel& kernel);

// Drops names and unused instructions, merges equal ones, and puts the rest in a fixed order.
EventKernel Canonicalize(const EventKernel& kernel);
// The bytes to hash for a canonical kernel. They hold no name.
std::string CanonicalBytes(const EventKernel& canonical);

}  // namespace kiln
