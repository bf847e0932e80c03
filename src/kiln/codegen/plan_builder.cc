#include "kiln/codegen/plan_builder.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "kiln/base/error.h"
#include "kiln/codegen/cuda/assertion.h"
#include "kiln/graph/symbol_uses.h"
#include "kiln/runtime/formulas.h"

namespace kiln {
namespace {

constexpr int64_t kScratchAlignment = 256;
constexpr int64_t kThreadScratchAlignment = 64;

template <typename T>
uint32_t FindOrAppend(std::vector<T>& items, const T& item) {
  const auto found = std::ranges::find(items, item);
  if (found != items.end()) return found - items.begin();
  items.push_back(item);
  return items.size() - 1;
}

// A quotient in which only the constant needs rounding.
std::optional<Extent> DivideTerms(Formula::Op op, const Extent& a, const Extent& b) {
  const auto whole = b.IsConstant() ? DivideExactly(a - a.constant(), b) : std::nullopt;
  if (!whole) return std::nullopt;
  return *whole + Evaluate({op, 0, 1}, std::array{a.constant(), b.constant()}).value();
}

}  // namespace

Extent Magnitude(const Extent& extent) {
  const auto size = [](int64_t x) { return x < 0 ? -Extent(x) : Extent(x); };
  Extent sum = size(extent.constant());
  for (const auto& [symbols, coefficient] : extent.terms()) {
    Extent product = size(coefficient);
    for (const SymbolId symbol : symbols) product *= Extent::Symbol(symbol);
    sum += product;
  }
  return sum;
}

PlanBuilder::PlanBuilder(const Target& target, uint32_t symbol_count) : target_(target) {
  program_.plan.symbol_count = symbol_count;
  StartVariant({});
}

void PlanBuilder::BindToScalar(SymbolId symbol, uint32_t slot) {
  program_.plan.bindings.push_back({SymbolBinding::Kind::kScalar, symbol, slot});
}

void PlanBuilder::AddDemands(const LaunchDemands& demands) {
  Plan& plan = program_.plan;
  plan.scalar_count = demands.scalar_count;
  for (const auto& [non_negative, reason] : demands.bounds) {
    plan.requirements.push_back({SlotOf(non_negative), reason});
  }
  for (const auto& [slot, dtype] : demands.integer_scalars) {
    FindOrAppend(plan.scalars, {slot, dtype});
  }
}

Slot PlanBuilder::SlotOf(const Formula& formula) {
  Plan& plan = program_.plan;
  const auto [entry, is_new] =
      formula_slots_.emplace(formula, plan.symbol_count + plan.formulas.size());
  if (is_new) {
    plan.formulas.push_back(formula);
    ExtendExample(formula);
  }
  return entry->second;
}

// A symbol's id is its slot, whether it is the graph's or a derived one.
Slot PlanBuilder::SlotOf(const Extent& extent) {
  const auto constant = [&](int64_t value) { return SlotOf({Formula::Op::kConstant, value, 0}); };
  std::optional<Slot> sum;
  if (extent.constant() != 0 || extent.IsConstant()) sum = constant(extent.constant());
  for (const auto& [symbols, coefficient] : extent.terms()) {
    Slot product = symbols[0];
    for (size_t i = 1; i < symbols.size(); ++i) {
      product = SlotOf({Formula::Op::kMul, product, symbols[i]});
    }
    if (coefficient != 1) product = SlotOf({Formula::Op::kMul, product, constant(coefficient)});
    sum = sum ? SlotOf({Formula::Op::kAdd, *sum, product}) : product;
  }
  return *sum;
}

Extent PlanBuilder::Derive(Formula::Op op, const Extent& a, const Extent& b) {
  return Extent::Symbol(SlotOf({op, SlotOf(a), SlotOf(b)}));
}

Extent PlanBuilder::FloorDiv(const Extent& a, const Extent& b) {
  if (b == 0) return 0;
  if (a.IsConstant() && b.IsConstant()) return a.constant() / b.constant();
  if (auto exact = DivideTerms(Formula::Op::kFloorDiv, a, b)) return *std::move(exact);
  return Derive(Formula::Op::kFloorDiv, a, b);
}

Extent PlanBuilder::CeilDiv(const Extent& a, const Extent& b) {
  if (b == 0) return 0;
  if (a.IsConstant() && b.IsConstant()) return FloorDiv(a + b - 1, b);
  if (auto exact = DivideTerms(Formula::Op::kCeilDiv, a, b)) return *std::move(exact);
  return Derive(Formula::Op::kCeilDiv, a, b);
}

Extent PlanBuilder::Min(const Extent& a, const Extent& b) {
  if ((b - a).IsNonNegative()) return a;
  return (a - b).IsNonNegative() ? b : Derive(Formula::Op::kMin, a, b);
}

Extent PlanBuilder::Max(const Extent& a, const Extent& b) {
  if ((b - a).IsNonNegative()) return b;
  return (a - b).IsNonNegative() ? a : Derive(Formula::Op::kMax, a, b);
}

Extent PlanBuilder::LessEqual(const Extent& a, const Extent& b) {
  if ((b - a).IsNonNegative()) return 1;
  return (a - b - 1).IsNonNegative() ? 0 : Derive(Formula::Op::kLessEqual, a, b);
}

Extent PlanBuilder::CeilLog2(const Extent& a) {
  if (!a.IsConstant()) return Derive(Formula::Op::kCeilLog2, a, a);
  return a.constant() < 2 ? 0 : std::bit_width(static_cast<uint64_t>(a.constant() - 1));
}

Extent PlanBuilder::ShiftLeft(const Extent& a, const Extent& b) {
  return Derive(Formula::Op::kShiftLeft, a, b);
}

TensorSpec PlanBuilder::SpecOf(const TensorType& type) {
  TensorSpec spec{.dtype = type.dtype};
  spec.alignment = SizeOf(ComponentType(type.dtype));
  for (const Extent& extent : type.shape) spec.shape.push_back(SlotOf(extent));
  return spec;
}

BufferId PlanBuilder::AddBuffer(Argument::Kind kind, size_t position, const TensorType& type) {
  const Extent elements = ElementCount(type.shape) * (IsComplex(type.dtype) ? 2 : 1);
  buffers_.push_back(
      {kind, static_cast<uint32_t>(position), ComponentType(type.dtype), elements, elements});
  variant_.largest_span = std::max(variant_.largest_span, ExampleOf(elements));
  return buffers_.size() - 1;
}

BufferId PlanBuilder::AddInput(const TensorType& type, const Shape& strides) {
  DeclareInput(type, strides);
  return InputAt(program_.plan.inputs.size() - 1, type, strides);
}

void PlanBuilder::DeclareInput(const TensorType& type, const Shape& strides) {
  std::vector<TensorSpec>& inputs = program_.plan.inputs;
  inputs.push_back(SpecOf(type));
  const auto position = static_cast<uint32_t>(inputs.size() - 1);
  for (uint32_t axis = 0; axis < strides.size(); ++axis) {
    inputs.back().strides.push_back(SlotOf(strides[axis]));
    const std::optional<SymbolId> symbol = StrideSymbol(type.shape[axis], strides[axis]);
    if (!symbol || *symbol >= program_.plan.symbol_count) continue;
    program_.plan.bindings.push_back(
        {SymbolBinding::Kind::kStride, *symbol, position, axis, strides[axis].KnownFactor()});
  }
}

BufferId PlanBuilder::InputAt(size_t position, const TensorType& type, const Shape& strides) {
  const BufferId buffer = AddBuffer(Argument::Kind::kInput, position, type);
  if (strides.empty()) return buffer;
  // No stride is refused here, however large: a launch finds one that overflows an address.
  constexpr int64_t kFar = int64_t{1} << 31;
  Extent& span = buffers_[buffer].span = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    const Extent& stride = strides[axis];
    const Extent step = stride.IsConstant() ? std::abs(std::clamp(stride.constant(), -kFar, kFar))
                                            : Magnitude(stride);
    const Extent& extent = type.shape[axis];
    const Extent count = extent.IsConstant() ? Min(extent, kFar) : extent;
    span += count.IsConstant() && step.IsConstant() ? Min(count * step, kFar) : count * step;
  }
  if (IsComplex(type.dtype)) span *= 2;
  variant_.largest_span = std::max(variant_.largest_span, ExampleOf(span));
  return buffer;
}

BufferId PlanBuilder::AddOutput(const TensorType& type) {
  DeclareOutput(type);
  return OutputAt(program_.plan.outputs.size() - 1, type);
}

void PlanBuilder::DeclareOutput(const TensorType& type) {
  program_.plan.outputs.push_back(SpecOf(type));
}

BufferId PlanBuilder::OutputAt(size_t position, const TensorType& type) {
  return AddBuffer(Argument::Kind::kOutput, position, type);
}

BufferId PlanBuilder::AddTemporary(DType dtype, const Extent& elements) {
  const BufferId buffer = AddBuffer(Argument::Kind::kScratch, buffers_.size(), {dtype, {elements}});
  buffers_[buffer].is_used = guard_;
  return buffer;
}

BufferId PlanBuilder::AddShared(DType dtype, int64_t elements) {
  const BufferId buffer = AddTemporary(dtype, elements);
  buffers_[buffer].is_shared = true;
  return buffer;
}

void PlanBuilder::AllowAlias(BufferId output, BufferId input) {
  buffers_[output].aliases.push_back(input);
  program_.plan.aliases.push_back({buffers_[output].position, buffers_[input].position});
}

bool PlanBuilder::IsDense(BufferId buffer) const {
  return !IsInput(buffer) || program_.plan.inputs[buffers_[buffer].position].strides.empty();
}

std::string PlanBuilder::NameOf(BufferId buffer) const {
  const std::string_view kind = IsInput(buffer) ? "in" : IsOutput(buffer) ? "out" : "t";
  return Format("{}{}", kind, buffers_[buffer].position);
}

void PlanBuilder::MoveInto(BufferId temporary, BufferId output) {
  buffers_[temporary] = buffers_[output];
}

// Until PlaceTemporaries(), a scratch argument names its buffer rather than an offset.
Argument PlanBuilder::ArgumentFor(BufferId buffer) {
  return {buffers_[buffer].kind, buffers_[buffer].position};
}

// Repeated layers make the same kernel many times over. It is compiled once.
uint32_t PlanBuilder::AddKernel(ir::Kernel kernel, KernelSummary summary) {
  const auto [first, last] = kernels_by_size_.equal_range(kernel.code.size());
  for (auto match = first; match != last; ++match) {
    if (program_.kernels[match->second] != kernel) continue;
    std::vector<ValueId>& nodes = program_.summaries[match->second].nodes;
    nodes.insert(nodes.end(), summary.nodes.begin(), summary.nodes.end());
    return match->second;
  }
  kernels_by_size_.emplace(kernel.code.size(), program_.kernels.size());
  program_.kernels.push_back(std::move(kernel));
  program_.summaries.push_back(std::move(summary));
  return program_.kernels.size() - 1;
}

void PlanBuilder::AddStep(Step step) {
  const size_t number = program_.plan.steps.size();
  for (const Argument& argument : step.arguments) {
    if (argument.kind != Argument::Kind::kScratch) continue;
    Buffer& buffer = buffers_[argument.index];
    if (!buffer.first_step) buffer.first_step = number;
    buffer.last_step = number;
  }
  program_.plan.steps.push_back(std::move(step));
}

void PlanBuilder::AddLaunch(KernelBuilder& kernel, const Launch& launch) {
  if (launch.tasks != 0) Add(Close(kernel, launch));
}

void PlanBuilder::AddLaunches(size_t count,
                              const std::function<Launch(KernelBuilder&, size_t)>& write) {
  constexpr size_t kMostArguments = 512;  // Drivers before 530 take only 4 KiB of parameters.
  std::vector<Written> launches;
  for (size_t i = 0; i < count; ++i) {
    KernelBuilder kernel(*this);
    Written next = Close(kernel, write(kernel, i));
    const int64_t blocks = next.summary.tasks.AsConstant().value();
    const auto like = std::ranges::find_if(launches, [&](const Written& x) {
      return x.code.blocks_per_set == blocks && x.code.code == next.code.code &&
             x.code.memories == next.code.memories && x.code.block == next.code.block &&
             x.code.argument_count == next.code.argument_count &&
             x.step.arguments.size() + next.step.arguments.size() <= kMostArguments &&
             (x.code.argument_sets + 1) * blocks <= INT32_MAX;
    });
    if (like == launches.end()) {
      next.code.blocks_per_set = blocks;
      launches.push_back(std::move(next));
      continue;
    }
    ++like->code.argument_sets;
    std::ranges::copy(next.step.arguments, std::back_inserter(like->step.arguments));
    std::ranges::copy(next.summary.nodes, std::back_inserter(like->summary.nodes));
    like->summary.tasks += blocks;
    like->summary.bytes = CappedSum(like->summary.bytes, next.summary.bytes);
    like->summary.microseconds += next.summary.microseconds;
  }
  for (Written& launch : launches) {
    const int sets = launch.code.argument_sets;
    if (sets > 1) launch.summary.schedule += Format(", {} times", sets);
    Add(std::move(launch));
  }
}

void PlanBuilder::Add(Written launch) {
  launch.step.count = SlotOf(launch.summary.tasks * guard_);
  launch.step.kernel = AddKernel(std::move(launch.code), std::move(launch.summary));
  AddStep(std::move(launch.step));
}

PlanBuilder::Written PlanBuilder::Close(KernelBuilder& kernel, const Launch& launch) {
  if (kernel.may_skip_) kernel.Emit({ir::Opcode::kEnd});
  ir::Kernel code = kernel.Finish(kernel.arguments_.size(), launch.block);

  std::vector<int> claimed(code.memories.size(), 1);
  for (const ir::Instruction& instruction : code.code) {
    // A host kernel tests an address before it streams to it.
    const bool tested = !target_.is_cuda() && instruction.hint == ir::Hint::kStreaming;
    if (instruction.memory < 0 || tested) continue;
    claimed[instruction.memory] = std::max(claimed[instruction.memory], instruction.alignment);
  }
  for (size_t memory = 0; memory < claimed.size(); ++memory) {
    if (code.memories[memory].space != ir::Space::kGlobal) continue;
    const auto [kind, position] = kernel.arguments_[code.memories[memory].argument];
    if (kind != Argument::Kind::kInput && kind != Argument::Kind::kOutput) continue;
    Plan& plan = program_.plan;
    if (std::ranges::count(kernel.tensor_maps_, code.memories[memory].argument,
                           &TensorMap::argument) > 0) {
      claimed[memory] = 16;
    }
    TensorSpec& spec = (kind == Argument::Kind::kInput ? plan.inputs : plan.outputs)[position];
    spec.alignment = std::max<uint32_t>(spec.alignment, std::min(claimed[memory], 16));
  }

  KernelSummary summary{launch.schedule, 0,          launch.nodes,
                        launch.tasks,    condition_, launch.microseconds};
  for (const auto& [buffer, memory] : kernel.memories_) {
    if (buffers_[buffer].is_shared) continue;
    summary.bytes = CappedSum(summary.bytes, ElementsOf(buffer) * SizeOf(ElementType(buffer)));
  }
  return {std::move(code),
          std::move(summary),
          {.arguments = kernel.arguments_,
           .work = SlotOf(launch.work),
           .thread_scratch = SlotOf(kernel.thread_scratch_bytes_),
           .tensor_maps = kernel.tensor_maps_}};
}

Extent PlanBuilder::CappedSum(const Extent& a, const Extent& b) {
  constexpr size_t kMostTerms = 64;
  const bool is_short = a.terms().size() + b.terms().size() <= kMostTerms;
  return is_short ? a + b : Derive(Formula::Op::kAdd, a, b);
}

Extent PlanBuilder::Opaque(int64_t value) { return Extent::Symbol(SlotOf(Extent(value))); }

void PlanBuilder::Require(const Extent& non_negative, const std::string& message) {
  if (!non_negative.IsNonNegative()) {
    program_.plan.requirements.push_back({SlotOf(non_negative * guard_), message});
  }
}

void PlanBuilder::AddZero(BufferId buffer) {
  AddStep({.kind = Step::Kind::kZero,
           .count = SlotOf(ElementsOf(buffer) * SizeOf(ElementType(buffer)) * guard_),
           .arguments = {ArgumentFor(buffer)}});
}

void PlanBuilder::Repeat(const Extent& count, const std::function<void()>& body,
                         std::optional<BufferId> limit) {
  std::vector<Step>& steps = program_.plan.steps;
  const size_t head = steps.size();
  Step repeat{.kind = Step::Kind::kRepeat, .count = SlotOf(count * guard_)};
  if (limit) repeat.arguments = {ArgumentFor(*limit)};
  AddStep(std::move(repeat));
  limit_ = limit;
  body();
  limit_.reset();
  steps[head].body_steps = steps.size() - head - 1;
  // What one round leaves, the next may read.
  for (size_t step = head; step < steps.size(); ++step) {
    for (const Argument& argument : steps[step].arguments) {
      if (argument.kind != Argument::Kind::kScratch) continue;
      Buffer& buffer = buffers_[argument.index];
      buffer.first_step = std::min(*buffer.first_step, head);
      buffer.last_step = steps.size() - 1;
    }
  }
}

void PlanBuilder::When(const Extent& holds, const std::string& condition,
                       const std::function<void()>& body) {
  // As one symbol, it adds only one to the degree of what it multiplies.
  const Extent both = guard_ * holds;
  const Extent outer =
      std::exchange(guard_, both.IsConstant() ? both : Extent::Symbol(SlotOf(both)));
  const size_t length = condition_.size();
  condition_ += condition_.empty() || condition.empty() ? condition : " and " + condition;
  body();
  condition_.resize(length);
  guard_ = outer;
}

// Temporaries that are never alive together share a region of the scratch.
void PlanBuilder::PlaceTemporaries() {
  std::vector<BufferId> temporaries;
  for (BufferId buffer = 0; buffer < buffers_.size(); ++buffer) {
    if (buffers_[buffer].first_step) temporaries.push_back(buffer);
  }
  std::ranges::stable_sort(temporaries, {}, [&](BufferId id) { return buffers_[id].first_step; });

  std::vector<Extent> region_bytes;
  std::vector<size_t> region_of(buffers_.size());
  std::multimap<size_t, size_t> busy_until;
  std::multimap<Extent, size_t> free_by_size;
  for (const BufferId id : temporaries) {
    const Buffer& buffer = buffers_[id];
    while (!busy_until.empty() && busy_until.begin()->first < *buffer.first_step) {
      const size_t region = busy_until.extract(busy_until.begin()).mapped();
      free_by_size.emplace(region_bytes[region], region);
    }
    const Extent bytes = buffer.elements * SizeOf(buffer.dtype) * buffer.is_used;
    auto fit = free_by_size.lower_bound(bytes);
    if (fit == free_by_size.end() && !free_by_size.empty()) --fit;
    if (fit == free_by_size.end()) {
      region_of[id] = region_bytes.size();
      region_bytes.push_back(bytes);
    } else {
      region_of[id] = free_by_size.extract(fit).mapped();
      region_bytes[region_of[id]] = Max(region_bytes[region_of[id]], bytes);
    }
    busy_until.emplace(buffer.last_step, region_of[id]);
  }

  std::vector<Slot> offsets;
  Extent end;
  for (const Extent& bytes : region_bytes) {
    offsets.push_back(SlotOf(end));
    end = CappedSum(end, CeilDiv(bytes, kScratchAlignment) * kScratchAlignment);
  }
  program_.plan.scratch_bytes = SlotOf(end);
  for (Step& step : program_.plan.steps) {
    for (Argument& argument : step.arguments) {
      if (argument.kind == Argument::Kind::kScratch) {
        argument.index = offsets[region_of[argument.index]];
      }
    }
  }
}

ScheduledProgram PlanBuilder::Finish() {
  PlaceTemporaries();
  return std::move(program_);
}

KernelBuilder::KernelBuilder(PlanBuilder& plan) : ir::Builder(plan.target()), plan_(plan) {
  if (plan.limit_ && target().is_cuda()) SkipIfPast(*plan.limit_);
}

// The host launches rounds ahead of the GPU, so some come after the last. A kernel of the last
// round may see the limit before or after it is lowered, and runs either way.
void KernelBuilder::SkipIfPast(BufferId limit) {
  using Kind = kiln::Argument::Kind;
  const ir::Value is_past = Iteration() >= Load(Bind(limit), 0);
  const int word = ArgumentNumber({Kind::kExit});
  If(is_past & ir::Eq(Block() | Thread(), 0) & ir::Ne(Argument(word, kU64), 0), [&] {
    Store(Declare({.dtype = kU64, .argument = word}), 0,
          Argument(ArgumentNumber({Kind::kExit, 1}), kU64));
  });
  Emit({ir::Opcode::kIf, {}, {(~is_past).id()}});
  may_skip_ = true;
}

int KernelBuilder::ArgumentNumber(const kiln::Argument& argument) {
  return FindOrAppend(arguments_, argument);
}

ir::MemoryId KernelBuilder::Bind(BufferId buffer) {
  const auto [entry, is_new] = memories_.try_emplace(buffer);
  if (is_new && plan_.buffers_[buffer].is_shared) {
    entry->second = Shared(plan_.ElementType(buffer), plan_.ElementsOf(buffer).constant());
  } else if (is_new) {
    entry->second = Declare({.dtype = plan_.ElementType(buffer),
                             .argument = ArgumentNumber(plan_.ArgumentFor(buffer))});
  }
  return entry->second;
}

ir::MemoryId KernelBuilder::ThreadScratch(DType dtype, const Extent& elements) {
  const int offset =
      ArgumentNumber({kiln::Argument::Kind::kSlot, plan_.SlotOf(thread_scratch_bytes_)});
  thread_scratch_bytes_ +=
      plan_.CeilDiv(elements * SizeOf(dtype), kThreadScratchAlignment) * kThreadScratchAlignment;
  return Declare({.space = ir::Space::kThreadScratch, .dtype = dtype, .argument = offset});
}

ir::Value KernelBuilder::Int(const Extent& extent, DType dtype) {
  if (extent.IsConstant()) return ir::Convert(Constant(kI64, extent.constant()), dtype);
  return Argument(ArgumentNumber({kiln::Argument::Kind::kSlot, plan_.SlotOf(extent)}), dtype);
}

// Neither target divides quickly, so the launch works out a reciprocal, as a compiler would for a
// constant. Rounded up to 32 bits, it is exact for every dividend below 2^31.
ir::Value KernelBuilder::Divide(ir::Value dividend, const Extent& divisor) {
  const DType dtype = dividend.dtype();
  if (divisor.IsConstant() || dtype == kI64) {
    const DType bits = dtype == kI64 ? kU64 : kU32;
    const Extent clamped = dtype == kI64 ? divisor : plan_.Min(divisor, INT32_MAX);
    return Convert(Convert(dividend, bits) / Convert(Max(Int(clamped, dtype), 1), bits), dtype);
  }
  const Extent clamped = plan_.Min(divisor, int64_t{1} << 31);
  const Extent shift = 31 + plan_.CeilLog2(clamped);
  const ir::Value reciprocal = Int(plan_.CeilDiv(plan_.ShiftLeft(1, shift), clamped), kU32);
  const ir::Value product = Convert(Convert(dividend, kU32), kU64) * Convert(reciprocal, kU64);
  return Convert(product >> Int(shift, kU64), dtype);
}

ir::Value KernelBuilder::Scalar(uint32_t slot, DType dtype) {
  const uint32_t index = FindOrAppend(plan_.program_.plan.scalars, {slot, dtype});
  return Argument(ArgumentNumber({kiln::Argument::Kind::kScalar, index}), dtype);
}

ir::Value KernelBuilder::Iteration() {
  return Argument(ArgumentNumber({kiln::Argument::Kind::kIteration}), kI64);
}

ir::Value KernelBuilder::MapTensor(BufferId buffer, const Shape& shape, const Shape& strides,
                                   int box_rows) {
  Bind(buffer);
  const int bytes = SizeOf(plan_.ElementType(buffer));
  TensorMap& map = tensor_maps_.emplace_back();
  map.argument = ArgumentNumber(plan_.ArgumentFor(buffer));
  map.element_bytes = bytes;
  for (const Extent& extent : shape) map.shape.push_back(plan_.SlotOf(extent));
  for (const Extent& stride : strides) map.strides.push_back(plan_.SlotOf(stride * bytes));
  map.box_rows = box_rows;
  return Emit({ir::Opcode::kTensorMap, {kU64}, {}, tensor_maps_.size() - 1});
}

void KernelBuilder::FaultIf(ir::Value condition, const std::string& message) {
  if (!fault_word_) {
    fault_word_ =
        Declare({.dtype = kU32, .argument = ArgumentNumber({kiln::Argument::Kind::kFault})});
  }
  const int64_t code = 1 + FindOrAppend(plan_.program_.plan.faults, message);
  If(condition.lanes() == 1 ? condition : ir::AnyLane(condition), [&] {
    Store(*fault_word_, 0, Constant(kU32, code));
    if (!target().is_cuda()) return;
    const ir::Value text = Argument(ArgumentNumber({kiln::Argument::Kind::kFault, 1}), kU64);
    If(ir::Ne(text, 0), [&] {
      Assembly(std::string(cuda::kAssert), {}, std::array{Address(*fault_word_, 0), text});
    });
  });
}

}  // namespace kiln
