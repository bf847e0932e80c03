#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kiln/base/number.h"
#include "kiln/base/target.h"
#include "kiln/codegen/ir/ir.h"

namespace kiln::ir {

class Builder;

// A value under construction. A default one is absent, which as a mask means "every lane".
class Value {
 public:
  Value() = default;
  Value(Builder* builder, Id id) : builder_(builder), id_(id) {}

  explicit operator bool() const { return builder_ != nullptr; }
  Builder& builder() const { return *builder_; }
  Id id() const { return id_; }
  Type type() const;
  DType dtype() const { return type().dtype; }
  int lanes() const { return type().lanes; }

 private:
  Builder* builder_ = nullptr;
  Id id_ = -1;
};

// A value, or a C++ number that takes the dtype of the value beside it.
struct Operand {
  Operand(Value value) : value(value) {}
  template <std::integral T>
  Operand(T number) : number(static_cast<int64_t>(number)) {}
  Operand(double number) : number(number) {}

  Value value;
  Number number;
};

// A mutable value.
class Variable {
 public:
  Variable() = default;
  explicit Variable(Value declaration) : declaration_(declaration) {}
  Value Get() const;
  void Set(Operand value) const;  // A scalar fills every lane.
  Value declaration() const { return declaration_; }

 private:
  Value declaration_;
};

struct MemoryId {
  int index = -1;
};

struct Access {
  Value mask;
  int alignment = 0;  // In bytes; 0 promises only the element's.
  Hint hint = Hint::kNone;
};

// Writes one kernel. It folds integer and predicate constants and identities (x + 0, x * 1, a
// select on a constant, a constant mask) and reuses an equal pure instruction that is in scope.
// Within straight-line code, reading a variable gives the value last set. Loads are never reused
// or moved.
class Builder {
 public:
  explicit Builder(const Target& target);
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder();

  const Target& target() const;

  // The general form of everything below.
  Value Emit(Instruction instruction);
  const Instruction& Definition(Value value) const;  // Stays valid until Finish().

  Value Constant(Type type, const Number& number);
  Value Constant(DType dtype, const Number& number) { return Constant(Type{dtype}, number); }
  Value Bits(Type type, uint64_t bits);
  Value Argument(int index, DType dtype);
  Value LaneIndex(Type type);
  Value FirstTask();
  Value LastTask();
  Value Thread();
  Value LaneOfWarp();
  Value Block();

  MemoryId Declare(const Memory& memory);
  MemoryId Local(DType dtype, int64_t size);
  MemoryId Shared(DType dtype, int64_t size, int alignment = 16);
  DType ElementType(MemoryId memory) const;
  // A vector offset gathers, and then gives the number of lanes itself.
  Value Load(MemoryId memory, Operand offset, int lanes = 1, const Access& access = {});
  void Store(MemoryId memory, Operand offset, Value value, const Access& access = {});
  // Into the second-level cache. On the host, kStreaming asks for the first.
  void Prefetch(MemoryId memory, Value offset, Hint hint = Hint::kNone);
  Value AtomicAdd(MemoryId memory, Operand offset, Value value);
  Value Address(MemoryId memory, Operand offset);

  Variable Var(Value initial);

  // Bounds that are all C++ numbers count in i32. An `unroll` of 1 forbids unrolling; the trip
  // count asks for all of it. A loop known to run never or once leaves no loop behind.
  void For(Operand begin, Operand end, Operand step, const std::function<void(Value)>& body,
           int unroll = 1);
  void Loop(const std::function<void()>& body);
  void BreakIf(Value condition);
  // An absent condition holds.
  void If(Value condition, const std::function<void()>& then,
          const std::function<void()>& otherwise = nullptr);

  void Barrier();
  void Fence();
  // In `text`, %0, %1, ... are the lanes of `updated`, then those of `operands`.
  void Assembly(std::string text, std::span<const Variable> updated = {},
                std::span<const Value> operands = {});

  void Matrix(Opcode opcode, const Matrices& matrices, std::span<const Variable> updated,
              std::span<const Value> operands = {});

  // Drops what nothing uses. The builder is spent.
  Kernel Finish(int argument_count, const BlockShape& block = {});

 private:
  void Update(Instruction instruction, std::span<const Variable> updated,
              std::span<const Value> operands);

  struct State;
  std::unique_ptr<State> state_;
};

// Lane by lane. A scalar beside a vector is splat first; dtypes must already agree.
Value operator+(Operand a, Operand b);
Value operator-(Operand a, Operand b);
Value operator*(Operand a, Operand b);
Value operator/(Operand a, Operand b);
Value operator%(Operand a, Operand b);
Value operator&(Operand a, Operand b);
Value operator|(Operand a, Operand b);
Value operator^(Operand a, Operand b);
Value operator<<(Operand a, Operand b);
Value operator>>(Operand a, Operand b);
Value operator<(Operand a, Operand b);
Value operator<=(Operand a, Operand b);
Value operator>(Operand a, Operand b);
Value operator>=(Operand a, Operand b);
Value operator-(Value a);
Value operator~(Value a);  // Also negates a predicate.
Value Eq(Operand a, Operand b);
Value Ne(Operand a, Operand b);
Value Min(Operand a, Operand b);
Value Max(Operand a, Operand b);
Value MulAdd(Operand a, Operand b, Operand c);
Value Select(Value condition, Operand then, Operand otherwise);
Value Unary(Opcode opcode, Value a);  // kAbs, kSqrt, kFloor and the like.
Value Convert(Value a, DType dtype);
Value ConvertInRange(Value a, DType dtype);  // Cheaper, as it need not saturate.
Value Bitcast(Value a, DType dtype);         // The lanes change if the element's size does.
Value Call(std::string function, std::span<const Value> operands);

// The value of an integer or predicate constant.
std::optional<int64_t> AsInteger(Value a);

// Both masks; either may be absent.
Value Both(Value a, Value b);

Value Splat(Value a, int lanes);  // A value that has those lanes already is returned as it is.
Value Shuffle(std::span<const Value> sources, std::vector<int> lanes);  // Sources have one type.
Value Lane(Value a, int lane);
Value Lanes(Value a, int first, int count);
Value Concat(std::span<const Value> parts);
Value AnyLane(Value predicate);
Value WarpShuffle(Value a, Operand source_lane);

}  // namespace kiln::ir
