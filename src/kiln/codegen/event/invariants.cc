#include "kiln/codegen/event/invariants.h"

#include <algorithm>

#include "kiln/codegen/event/evaluator.h"

namespace kiln::event {
namespace {

// In instructions: about what one more launch costs.
constexpr int64_t kMostRepeatedCost = 1500;
constexpr size_t kMostHeldInRegisters = 6;
// On the host a launch is only a call, and a table keeps a long preamble out of the main kernel.
constexpr size_t kMostRepeatedOnHost = 32;
// Half of the 4,096 bytes of arguments that every GPU takes.
constexpr uint32_t kParametersPerLaunch = 256;

void LaunchOneThread(KernelBuilder& kernel, const std::string& schedule) {
  kernel.plan().AddLaunch(kernel, {schedule, 1, 0, {.threads = kernel.target().is_cuda() ? 1 : 0}});
}

// A table holds floats. An f32 cannot hold every u32, so it keeps the bits.
ir::Value ToEntry(ir::Value value, DType precision) {
  return value.dtype() == kU32 && precision == kF32 ? Bitcast(value, kF32)
                                                    : Convert(value, precision);
}

ir::Value FromEntry(ir::Value entry) {
  return entry.dtype() == kF32 ? Bitcast(entry, kU32) : ConvertInRange(entry, kU32);
}

}  // namespace

ir::Value InvariantReader::Read(NodeId id) const {
  const Node& node = graph()[id];
  if (node.op == NodeOp::kConstant) return kernel_->Constant(node.dtype, node.constant());
  if (node.op == NodeOp::kParameter) {
    if (!parameters_) return kernel_->Scalar(node.index, node.dtype);
    return kernel_->Load(kernel_->Bind(*parameters_), table_.base + node.index);
  }
  if (const auto found = held_.find(id); found != held_.end()) return found->second;
  const ir::Value value = kernel_->Load(table_.memory, table_.base + offsets_.at(id));
  if (node.dtype == kU32) return FromEntry(value);
  return node.dtype == kBool ? ir::Ne(value, 0.0) : value;
}

Array InvariantReader::ReadArray(NodeId id, int lanes) const {
  return {table_, offsets_.at(id), graph()[id], lanes};
}

InvariantReader InvariantReader::Anchored(ir::Value counter) const {
  InvariantReader anchored = *this;
  if (!kernel_->target().is_cuda()) {
    anchored.table_.base = counter >> 63;
    return anchored;
  }
  // NVRTC would see through that.
  const ir::Variable zero = kernel_->Var(kernel_->Constant(kU32, int64_t{0}));
  kernel_->Assembly("", {&zero, 1});
  // The factor lets neighbouring loads merge.
  anchored.table_.base = ir::Convert(zero.Get(), kI64) * 4;
  return anchored;
}

Invariants::Invariants(PlanBuilder& plan, const EventProgram& program) : program_(program) {
  const ExprGraph& graph = program.graph();
  if (plan.target().is_cuda() && program.kernel().demands.scalar_count > kParametersPerLaunch) {
    StageParameters(plan);
  }
  std::vector<NodeId> readers = program.event_nodes();
  readers.insert(readers.end(), program.total_nodes().begin(), program.total_nodes().end());
  const std::vector<NodeId> wanted = program.InvariantOperands(readers);
  const std::vector<NodeId> nodes = program.Closure(wanted);
  ArrayLayout layout = LayOutArrays(graph, nodes, wanted);
  const bool is_few =
      plan.target().is_cuda() ||
      program.InvariantOperands(program.event_nodes()).size() <= kMostRepeatedOnHost;
  if (layout.size == 0 && is_few && program.Cost(nodes) <= kMostRepeatedCost) return;

  for (const NodeId id : wanted) {
    if (!graph[id].IsArray()) layout.offsets[id] = layout.size++;
  }
  offsets_ = layout.offsets;
  table_ = plan.AddTemporary(program.kernel().precision, layout.size);
  KernelBuilder kernel(plan);
  Tabulate(Open(kernel, {}), wanted);
  LaunchOneThread(kernel, "event invariants");
}

void Invariants::StageParameters(PlanBuilder& plan) {
  const DType precision = program_.kernel().precision;
  const uint32_t count = program_.kernel().demands.scalar_count;
  std::vector<uint32_t> used;
  for (NodeId id = 0; id < program_.graph().size(); ++id) {
    const Node& node = program_.graph()[id];
    if (node.op == NodeOp::kParameter) used.push_back(node.index);
  }
  if (used.size() <= kParametersPerLaunch) return;
  parameters_ = plan.AddTemporary(precision, count);
  for (size_t first = 0; first < used.size(); first += kParametersPerLaunch) {
    KernelBuilder kernel(plan);
    for (size_t i = first; i < std::min<size_t>(used.size(), first + kParametersPerLaunch); ++i) {
      kernel.Store(kernel.Bind(*parameters_), used[i], kernel.Scalar(used[i], precision));
    }
    LaunchOneThread(kernel, "event parameters");
  }
}

void Invariants::Tabulate(const InvariantReader& reader, std::span<const NodeId> wanted) const {
  Evaluator evaluator(reader, 1, reader.table_);
  evaluator.Run(program_.Closure(wanted), wanted);
  for (const NodeId id : wanted) {
    if (program_.graph()[id].IsArray()) continue;
    reader.kernel().Store(reader.table_.memory, reader.offsets_.at(id),
                          ToEntry(evaluator.Get(id), program_.kernel().precision));
  }
}

InvariantReader Invariants::GivensOnly(KernelBuilder& kernel) const {
  InvariantReader reader;
  reader.kernel_ = &kernel;
  reader.graph_ = &program_.graph();
  reader.parameters_ = parameters_;
  reader.table_.base = kernel.Constant(kI64, int64_t{0});
  return reader;
}

InvariantReader Invariants::Open(KernelBuilder& kernel, std::span<const NodeId> nodes) const {
  InvariantReader reader = GivensOnly(kernel);
  if (table_) {
    reader.table_.memory = kernel.Bind(*table_);
    reader.offsets_ = offsets_;
    return reader;
  }
  const std::vector<NodeId> wanted = program_.InvariantOperands(nodes);
  Evaluator evaluator(reader, 1);
  evaluator.Run(program_.Closure(wanted), wanted);
  for (const NodeId id : wanted) reader.held_[id] = evaluator.Get(id);
  return reader;
}

InvariantReader Invariants::OpenForBlock(KernelBuilder& kernel,
                                         std::span<const NodeId> nodes) const {
  const std::vector<NodeId> wanted = program_.InvariantOperands(nodes);
  if (table_ || wanted.size() <= kMostHeldInRegisters) return Open(kernel, nodes);
  InvariantReader reader = GivensOnly(kernel);
  reader.table_.memory = kernel.Shared(program_.kernel().precision, std::ssize(wanted));
  for (const NodeId id : wanted) reader.offsets_.emplace(id, std::ssize(reader.offsets_));
  kernel.If(ir::Eq(kernel.Thread(), 0), [&] { Tabulate(reader, wanted); });
  kernel.Barrier();
  return reader;
}

}  // namespace kiln::event
