#include "kiln/codegen/product/host/result_writer.h"

#include <algorithm>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/accesses.h"
#include "kiln/codegen/generate/host/loops.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

using ir::Value;

constexpr int64_t kPartStep = 128;
constexpr int64_t kCachedElements = 1 << 16;

}  // namespace

DepthParts DepthParts::Of(PlanBuilder& plan, const Extent& depth, const Extent& tasks,
                          int64_t enough, int64_t shortest, std::optional<int64_t> longest) {
  // A symbol is not worth a second kernel if the constant factor of the tasks is half enough.
  const int64_t known_tasks = tasks.IsConstant() ? 0 : tasks.KnownFactor();
  Extent wanted = 1;
  if (2 * known_tasks < enough && Nominal(depth) >= (depth.IsConstant() ? 2 * shortest : 0)) {
    wanted = plan.Min(plan.FloorDiv(enough, plan.Max(tasks, 1)), plan.FloorDiv(depth, shortest));
  }
  if (longest) wanted = plan.Max(wanted, plan.CeilDiv(depth, *longest));
  if (wanted == 0 || wanted == 1) return {1, depth};
  const Extent length =
      plan.CeilDiv(plan.Max(depth, 1), plan.Max(wanted, 1) * kPartStep) * kPartStep;
  return {plan.Max(plan.CeilDiv(depth, length), 1), length};
}

Span DepthParts::Range(KernelBuilder& b, Value part, const Extent& depth) const {
  if (count == 1) return {b.Int(0), b.Int(depth)};
  const Value begin = part * b.Int(length);
  return {begin, Min(begin + b.Int(length), b.Int(depth))};
}

void ForBlocks(KernelBuilder& b, Span span, const Extent& length,
               const std::function<void(Span)>& body) {
  b.For(span.begin, Max(span.end, span.begin + 1), b.Int(length),
        [&](Value begin) { body({begin, Min(begin + b.Int(length), span.end)}); });
}

ResultWriter::ResultWriter(Launcher& launcher, const Epilogue& epilogue, const Extent& batch,
                           const Extent& rows, const SlotExtent& columns, int lanes,
                           const Extent& parts)
    : terms_(launcher.terms),
      plan_(launcher.plan),
      epilogue_(epilogue),
      batch_(batch),
      rows_(rows),
      columns_(columns.extent),
      lanes_(lanes),
      parts_(parts) {
  const Index column = Chunked(terms_, plan_, columns_, lanes);
  Rewriter to_lanes(terms_, {.axes = {{columns.slot, column}}});
  for (Stage& map : epilogue_.maps) map.Rewrite(to_lanes);
  for (const Stage& map : epilogue_.maps) {
    std::vector<Store> accesses = map.stores;
    for (const TermId load : terms_.Find(map.values, TermKind::kLoad)) {
      accesses.push_back({static_cast<BufferId>(terms_[load].id), terms_[load].index});
    }
    std::ranges::copy_if(accesses, std::back_inserter(far_accesses_), [&](const Store& access) {
      // An index that is itself loaded would have to be in range.
      const TermId offset = terms_.ValueOf(access.offset);
      return access.needed && (terms_.AxesOf(offset) & AxisBit(kMSlot)) != 0 &&
             !IsBelow(plan_.ElementsOf(access.buffer), kCachedElements) && !terms_.IsPicked(offset);
    });
  }
  if (parts == 1) return;
  const Shape shape = {parts, batch, rows, columns_};
  const Index offset = Dot({terms_.Axis(kPartSlot, parts), terms_.Axis(kBatchSlot, batch),
                            terms_.Axis(kMSlot, rows), column},
                           DenseStrides(shape));
  const DType dtype = plan_.ElementType(epilogue.result);
  const BufferId buffer =
      plan_.AddTemporary(dtype, ElementCount(shape) * plan_.LessEqual(2, parts));
  set_aside_ = {.values = {terms_.Result(epilogue.result, dtype, offset)},
                .stores = {{buffer, offset}}};
}

void ResultWriter::Write(const Scope& scope, Span rows, Span chunks, const Sums& sums,
                         Value part) const {
  KernelBuilder& b = scope.builder();
  b.If(
      Eq(b.Int(parts_), 1), [&] { WriteThrough(epilogue_.maps, scope, rows, chunks, sums); },
      [&] {
        Scope of_part = scope.Nested();
        of_part.Bind(kPartSlot, part);
        WriteThrough({&set_aside_, 1}, of_part, rows, chunks, sums);
      });
}

void ResultWriter::WriteThrough(std::span<const Stage> maps, const Scope& scope, Span rows,
                                Span chunks, const Sums& sums) const {
  KernelBuilder& b = scope.builder();
  const Value last_chunk = Min(chunks.end, b.Int(plan_.CeilDiv(columns_, lanes_)));
  b.For(rows.begin, Min(rows.end, b.Int(rows_)), 1, [&](Value row) {
    Scope line = scope.Nested();
    line.Bind(kMSlot, row);
    line.Hoist(RootsOf(maps));
    ForChunks(line, columns_, chunks.begin, last_chunk, [&](Scope& element, Value chunk) {
      element.DefineResult(epilogue_.result,
                           Convert(sums(row, chunk), plan_.ElementType(epilogue_.result)));
      element.Write(EvaluateMaps(element, maps));
    });
  });
}

void ResultWriter::Prefetch(const Scope& scope, Value row, int rows, Value chunk,
                            int chunks) const {
  if (far_accesses_.empty()) return;
  scope.builder().For(row, row + rows, 1, [&](Value at) {
    for (int j = 0; j < chunks; ++j) {
      Scope vector = scope.Nested();
      vector.Bind(kMSlot, at);
      vector.BindChunk(chunk, j);
      for (const Store& access : far_accesses_) vector.Prefetch(access.buffer, access.offset, 0);
    }
  });
}

// In the bytes that could be moved meanwhile. Only small amounts matter.
Extent ResultWriter::Work(const Extent& each) const {
  constexpr int64_t kPlenty = int64_t{1} << 30;
  return plan_.Min(batch_ * rows_ * columns_, kPlenty) * plan_.Min(each, kPlenty);
}

void ResultWriter::Launch(KernelBuilder& kernel, const std::string& schedule, const Extent& tasks,
                          const Extent& depth, const Extent& runs) const {
  // With few rows or columns, the time goes into reading the other operand.
  const Extent reuse = plan_.Max(plan_.Min(plan_.Min(rows_, columns_), 8), 1);
  const Extent each =
      plan_.CeilDiv(depth * 4, reuse) + 4 + terms_.Cost(RootsOf(epilogue_.maps)) / 2;
  plan_.AddLaunch(
      kernel,
      {.schedule = schedule, .tasks = tasks * runs, .work = Work(each), .nodes = epilogue_.nodes});
  if (parts_ != 1) AddUpParts(runs);
}

void ResultWriter::AddUpParts(const Extent& runs) const {
  const Store& partials = set_aside_.stores[0];
  const DType dtype = plan_.ElementType(partials.buffer);
  KernelBuilder b(plan_);
  b.For(b.FirstTask(), b.LastTask(), 1, [&](Value task) {
    Scope scope(b, terms_, lanes_);
    scope.Bind(kBatchSlot, task / b.Int(rows_));
    const Value first_row = task % b.Int(rows_);
    const Span chunks{b.Int(0), b.Int(plan_.CeilDiv(columns_, lanes_))};
    WriteThrough(epilogue_.maps, scope, {first_row, first_row + 1}, chunks,
                 [&](Value row, Value chunk) {
                   const ir::Variable sum = b.Var(b.Constant({dtype, lanes_}, int64_t{0}));
                   b.For(b.Int(0), b.Int(parts_), 1, [&](Value part) {
                     Scope each = scope.Nested();
                     each.Bind(kPartSlot, part);
                     each.Bind(kMSlot, row);
                     each.BindChunk(chunk, 0, columns_);
                     sum.Set(sum.Get() + each.Load(partials.buffer, partials.offset));
                   });
                   return sum.Get();
                 });
  });
  plan_.AddLaunch(
      b, {.schedule = Format("sum of a product's parts, {} lanes", lanes_),
          .tasks = batch_ * rows_ * runs * plan_.LessEqual(2, parts_) * plan_.Min(columns_, 1),
          .work = Work(parts_ * SizeOf(dtype)),
          .nodes = epilogue_.nodes});
}

}  // namespace kiln
