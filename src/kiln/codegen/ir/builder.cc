#include "kiln/codegen/ir/builder.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/ir/rules.h"

namespace kiln::ir {
namespace {

using enum Opcode;

struct InstructionHash {
  size_t operator()(const Instruction* instruction) const {
    uint64_t hash = static_cast<uint64_t>(instruction->opcode);
    const auto mix = [&](uint64_t word) { hash = std::rotl(hash ^ word, 29) * 0x9e3779b97f4a7c15; };
    mix(static_cast<uint64_t>(instruction->type.dtype) << 16 | instruction->type.lanes << 8);
    mix(instruction->immediate);
    for (const Id operand : instruction->operands) mix(operand);
    for (const int lane : instruction->lanes) mix(lane);
    return hash;
  }
};

struct InstructionEqual {
  bool operator()(const Instruction* a, const Instruction* b) const { return *a == *b; }
};

Value ValueOf(Builder& builder, const Operand& operand, DType dtype) {
  return operand.value ? operand.value : builder.Constant(dtype, operand.number);
}

DType CounterType(std::initializer_list<Operand> bounds) {
  DType dtype = kI32;
  for (const Operand& bound : bounds) {
    if (bound.value) return bound.value.dtype();
    if (!ToIntegerBits(bound.number, kI32)) dtype = kI64;
  }
  return dtype;
}

// A mask that has the same value in every lane becomes a scalar, and a true one absent.
Value NarrowMask(Value mask) {
  if (!mask || AsInteger(mask) == 1) return {};
  const Instruction& definition = mask.builder().Definition(mask);
  return definition.opcode == kSplat ? Value(&mask.builder(), definition.operands[0]) : mask;
}

bool IsFalse(Value predicate) { return predicate && AsInteger(predicate) == 0; }

}  // namespace

struct Builder::State {
  struct Facts {
    bool in_scope = true;
    int low_zeros = 0;  // Of an integer: how many of its lowest bits are known to be 0.
    // Of a variable: a value that it holds for as long as `State::stretch` equals this one.
    Id content = -1;
    int stretch = -1;
  };

  struct Region {
    size_t first_value;  // Into `scoped`.
    bool is_loop;
    bool has_break = false;
  };

  Id Append(Instruction instruction) {
    const Id id = static_cast<Id>(code.size());
    facts.push_back({.low_zeros = LowZeros(instruction)});
    if (!IsLeaf(instruction.opcode)) scoped.push_back(id);
    code.push_back(std::move(instruction));
    return id;
  }

  int LowZeros(const Instruction& instruction) const {
    if (!IsInteger(instruction.type.dtype)) return 0;
    const auto zeros = [&](int i) { return facts[instruction.operands[i]].low_zeros; };
    switch (instruction.opcode) {
      case kConstant:
        return std::countr_zero(instruction.immediate);
      case kAdd:
      case kSub:
        return std::min(zeros(0), zeros(1));
      case kMul:
        return std::min(zeros(0) + zeros(1), 64);
      case kConvert:
        return zeros(0);
      case kFor:
        return std::min(zeros(0), zeros(2));
      default:
        return 0;
    }
  }

  // The alignment that the caller claims, or more if the kernel itself places the memory.
  int Alignment(MemoryId id, Value offset, int claimed) const {
    const Memory& memory = memories[id.index];
    if (offset.lanes() > 1) return 0;
    if (memory.space != Space::kLocal && memory.space != Space::kShared) return claimed;
    const int step = SizeOf(memory.dtype) << std::min(facts[offset.id()].low_zeros, 8);
    return std::max(claimed, std::min(step, memory.alignment));
  }

  // Follows what variables hold through straight-line code.
  Id AppendEffect(Instruction instruction) {
    const Opcode opcode = instruction.opcode;
    if (opcode == kRead && facts[instruction.operands[0]].stretch == stretch) {
      return facts[instruction.operands[0]].content;
    }
    const Id id = Append(std::move(instruction));
    if (UpdatesVariables(opcode)) ++stretch;
    if (opcode == kVariable || opcode == kRead || opcode == kWrite) {
      const std::vector<Id>& operands = code[id].operands;
      Facts& variable = facts[opcode == kVariable ? id : operands.front()];
      variable.content = opcode == kRead ? id : operands.back();
      variable.stretch = stretch;
    }
    return id;
  }

  void Open(bool is_loop) {
    if (is_loop) ++stretch;
    regions.push_back({scoped.size(), is_loop});
  }

  void Close() {
    ++stretch;
    for (; scoped.size() > regions.back().first_value; scoped.pop_back()) {
      const Id id = scoped.back();
      facts[id].in_scope = false;
      if (IsPure(code[id].opcode)) available.erase(&code[id]);
    }
    regions.pop_back();
  }

  Target target;
  std::deque<Instruction> code;  // A deque, so that references survive appending.
  std::vector<Facts> facts;
  std::vector<Memory> memories;
  std::vector<DType> element_types;  // As declared: predicates are stored as u8.
  std::vector<Id> scoped;
  std::vector<Region> regions;
  int stretch = 0;  // Counts the points at which paths may join.
  std::unordered_map<const Instruction*, Id, InstructionHash, InstructionEqual> available;
};

Type Value::type() const {
  KILN_CHECK(builder_ != nullptr);
  return builder_->Definition(*this).type;
}

Value Variable::Get() const {
  return declaration_.builder().Emit({kRead, declaration_.type(), {declaration_.id()}});
}

void Variable::Set(Operand value) const {
  const Type type = declaration_.type();
  Builder& builder = declaration_.builder();
  const Value filled = Splat(ValueOf(builder, value, type.dtype), type.lanes);
  builder.Emit({kWrite, type, {declaration_.id(), filled.id()}});
}

Builder::Builder(const Target& target) : state_(std::make_unique<State>()) {
  state_->target = target;
}

Builder::~Builder() = default;

const Target& Builder::target() const { return state_->target; }

const Instruction& Builder::Definition(Value value) const {
  KILN_CHECK(value && &value.builder() == this && value.id() < std::ssize(state_->code));
  return state_->code[value.id()];
}

Value Builder::Emit(Instruction instruction) {
  for (const Id operand : instruction.operands) {
    KILN_CHECK(operand >= 0 && operand < std::ssize(state_->code));
    KILN_CHECK(state_->facts[operand].in_scope);
  }
  CheckTypes(*this, instruction);
  if (!IsPure(instruction.opcode)) return {this, state_->AppendEffect(std::move(instruction))};

  if (const auto found = state_->available.find(&instruction); found != state_->available.end()) {
    return {this, found->second};
  }
  if (const Value simpler = Simplify(*this, instruction)) return simpler;
  if (const Value expanded = Legalize(*this, instruction)) return expanded;
  const Id id = state_->Append(std::move(instruction));
  state_->available.emplace(&state_->code[id], id);
  return {this, id};
}

Value Builder::Constant(Type type, const Number& number) {
  return Bits(type, ConstantBits(type.dtype, number));
}

Value Builder::Bits(Type type, uint64_t bits) {
  return Emit({kConstant, type, {}, bits & AllOnes(type.dtype)});
}

Value Builder::Argument(int index, DType dtype) {
  return Emit({kArgument, {dtype}, {}, static_cast<uint64_t>(index)});
}

Value Builder::LaneIndex(Type type) {
  return type.lanes == 1 ? Bits(type, 0) : Emit({kLaneIndex, type});
}

Value Builder::FirstTask() { return Emit({kFirstTask, {kI64}}); }
Value Builder::LastTask() { return Emit({kLastTask, {kI64}}); }
Value Builder::Thread() { return Emit({kThread, {kI32}}); }
Value Builder::LaneOfWarp() { return Thread() & (kWarpSize - 1); }
Value Builder::Block() { return Emit({kBlock, {kI32}}); }

MemoryId Builder::Declare(const Memory& memory) {
  KILN_CHECK(!IsComplex(memory.dtype));
  KILN_CHECK(memory.space != (target().is_cuda() ? Space::kThreadScratch : Space::kShared));
  state_->element_types.push_back(memory.dtype);
  state_->memories.push_back(memory);
  if (memory.dtype == kBool) state_->memories.back().dtype = kU8;
  return {static_cast<int>(state_->memories.size()) - 1};
}

MemoryId Builder::Local(DType dtype, int64_t size) {
  return Declare({Space::kLocal, dtype, -1, size, target().vector_bytes()});
}

MemoryId Builder::Shared(DType dtype, int64_t size, int alignment) {
  return Declare({Space::kShared, dtype, -1, size, alignment});
}

DType Builder::ElementType(MemoryId memory) const {
  KILN_CHECK(memory.index >= 0 && memory.index < std::ssize(state_->memories));
  return state_->element_types[memory.index];
}

Value Builder::Load(MemoryId memory, Operand offset, int lanes, const Access& access) {
  const DType dtype = ElementType(memory);
  const Value at = ValueOf(*this, offset, kI64);
  const Value mask = NarrowMask(access.mask);
  if (at.lanes() > 1) lanes = at.lanes();
  if (IsFalse(mask)) return Bits({dtype, lanes}, 0);

  Instruction load{.opcode = kLoad,
                   .type = {state_->memories[memory.index].dtype, lanes},
                   .operands = {at.id()},
                   .memory = memory.index,
                   .alignment = state_->Alignment(memory, at, access.alignment),
                   .hint = access.hint};
  if (mask) load.operands.push_back(mask.id());
  const Value loaded = Emit(std::move(load));
  return dtype == kBool ? Ne(loaded, 0) : loaded;
}

void Builder::Store(MemoryId memory, Operand offset, Value value, const Access& access) {
  KILN_CHECK(value.dtype() == ElementType(memory));
  const Value at = ValueOf(*this, offset, kI64);
  const Value mask = NarrowMask(access.mask);
  if (IsFalse(mask)) return;
  if (value.dtype() == kBool) value = Convert(value, kU8);
  if (at.lanes() > 1) value = Splat(value, at.lanes());

  Instruction store{.opcode = kStore,
                    .type = value.type(),
                    .operands = {at.id(), value.id()},
                    .memory = memory.index,
                    .alignment = state_->Alignment(memory, at, access.alignment),
                    .hint = access.hint};
  if (mask) store.operands.push_back(mask.id());
  Emit(std::move(store));
}

void Builder::Prefetch(MemoryId memory, Value offset, Hint hint) {
  Emit({.opcode = kPrefetch, .operands = {offset.id()}, .memory = memory.index, .hint = hint});
}

Value Builder::AtomicAdd(MemoryId memory, Operand offset, Value value) {
  KILN_CHECK(value.dtype() == ElementType(memory));
  return Emit({.opcode = kAtomicAdd,
               .type = value.type(),
               .operands = {ValueOf(*this, offset, kI64).id(), value.id()},
               .memory = memory.index});
}

Value Builder::Address(MemoryId memory, Operand offset) {
  return Emit({.opcode = kAddress,
               .type = {state_->memories.at(memory.index).space == Space::kShared ? kU32 : kU64},
               .operands = {ValueOf(*this, offset, kI64).id()},
               .memory = memory.index});
}

Variable Builder::Var(Value initial) {
  return Variable(Emit({kVariable, initial.type(), {initial.id()}}));
}

void Builder::For(Operand begin, Operand end, Operand step, const std::function<void(Value)>& body,
                  int unroll) {
  const DType dtype = CounterType({begin, end, step});
  const Value first = ValueOf(*this, begin, dtype);
  const Value limit = ValueOf(*this, end, dtype);
  const Value stride = ValueOf(*this, step, dtype);
  if (IsFalse(first < limit)) return;
  const bool runs_once = AsInteger(first) && AsInteger(limit) && IsFalse(stride < limit - first);

  state_->Open(/*is_loop=*/true);
  const Value counter = Emit({kFor,
                              {dtype},
                              {first.id(), limit.id(), stride.id()},
                              static_cast<uint64_t>(std::max(unroll, 1))});
  body(runs_once ? first : counter);
  const bool keep_loop = !runs_once || state_->regions.back().has_break;
  state_->Close();
  if (keep_loop) {
    Emit({kEnd});
  } else {
    state_->code[counter.id()] = {};  // An unused constant.
  }
}

void Builder::Loop(const std::function<void()>& body) {
  Emit({kLoop});
  state_->Open(/*is_loop=*/true);
  body();
  state_->Close();
  Emit({kEnd});
}

void Builder::BreakIf(Value condition) {
  if (IsFalse(condition)) return;
  auto inner_first = std::views::reverse(state_->regions);
  const auto loop = std::ranges::find_if(inner_first, &State::Region::is_loop);
  KILN_CHECK(loop != inner_first.end());
  loop->has_break = true;
  Emit({kBreakIf, {}, {(condition ? condition : Bits({kBool}, 1)).id()}});
}

void Builder::If(Value condition, const std::function<void()>& then,
                 const std::function<void()>& otherwise) {
  if (!condition || AsInteger(condition) == 1) return then();
  if (IsFalse(condition)) return otherwise ? otherwise() : void();

  const auto region = [&](const std::function<void()>& body) {
    state_->Open(/*is_loop=*/false);
    body();
    state_->Close();
  };
  Emit({kIf, {}, {condition.id()}});
  region(then);
  if (otherwise) {
    Emit({kElse});
    region(otherwise);
  }
  Emit({kEnd});
}

void Builder::Barrier() { Emit({kBarrier}); }
void Builder::Fence() { Emit({kFence}); }

void Builder::Assembly(std::string text, std::span<const Variable> updated,
                       std::span<const Value> operands) {
  Update({.opcode = kAssembly, .text = std::move(text)}, updated, operands);
}

void Builder::Matrix(Opcode opcode, const Matrices& matrices, std::span<const Variable> updated,
                     std::span<const Value> operands) {
  Update({.opcode = opcode, .matrices = matrices}, updated, operands);
}

void Builder::Update(Instruction instruction, std::span<const Variable> updated,
                     std::span<const Value> operands) {
  instruction.immediate = updated.size();
  for (const Variable& each : updated) instruction.operands.push_back(each.declaration().id());
  for (const Value& operand : operands) instruction.operands.push_back(operand.id());
  Emit(std::move(instruction));
}

Kernel Builder::Finish(int argument_count, const BlockShape& block) {
  KILN_CHECK(state_->regions.empty());
  state_->available.clear();
  Kernel kernel{
      .argument_count = argument_count,
      .memories = std::move(state_->memories),
      .code = {std::move_iterator(state_->code.begin()), std::move_iterator(state_->code.end())},
      .block = block};
  state_->code.clear();
  RemoveDeadCode(kernel);
  return kernel;
}

}  // namespace kiln::ir
