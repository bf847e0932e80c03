#include "kiln/codegen/product/cuda/staged_copy.h"

#include <array>
#include <memory>
#include <vector>

#include "kiln/base/format.h"

namespace kiln::cuda {
namespace {

constexpr int kPanelChunks = kPanelBytes / kChunkBytes;

bool HasAsynchronousCopies(const Target& target) { return target.level >= 80; }

struct HeldChunk {
  Scope scope;
  Run::Loaded loaded;
  Value offset;
  Value is_inside;
};

}  // namespace

TileFiller::TileFiller(Terms& terms, PlanBuilder& plan, const Factor& factor, int threads,
                       bool may_overhang)
    : terms_(terms),
      factor_(factor),
      threads_(threads),
      may_overhang_(may_overhang || factor.is_grouped) {
  const std::optional<Index> offset = ChunkOffset(terms, plan, factor);
  if (offset && HasAsynchronousCopies(plan.target())) {
    chunk_offset_ = terms.ValueOf(*offset);
  } else {
    run_.emplace(terms, plan, factor.value, factor.columns(), kChunkBytes / SizeOf(factor.dtype));
  }
}

Value BytesOfChunk(KernelBuilder& b, const Factor& factor, Value column) {
  const Extent& length = factor.columns().extent;
  const int size = SizeOf(factor.dtype);
  const int lanes = kChunkBytes / size;
  if (length.KnownFactor() % lanes == 0) return Int32(b, kChunkBytes);
  return Min(b.Int(length, kI32) - column, lanes) * size;
}

void CopyChunk(KernelBuilder& b, Value target, BufferId buffer, Value offset, Value bytes,
               Value is_wanted) {
  const Value source = b.Emit({.opcode = ir::Opcode::kAddress,
                               .type = {kU64},
                               .operands = {offset.id()},
                               .memory = b.Bind(buffer).index,
                               .alignment = kChunkBytes});
  b.Assembly(
      "{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}", {},
      std::array{target, source, bytes, is_wanted ? is_wanted : b.Bits({kBool}, 1)});
}

Remainder TileFiller::Fill(KernelBuilder& b, const Tile& tile, const TileOrigin& origin,
                           Value is_wanted) const {
  const int lanes = kChunkBytes / SizeOf(tile.dtype);
  const int rows_at_once = threads_ / kPanelChunks;
  const Value row = b.Thread() % threads_ / kPanelChunks;
  const Value chunk = b.Thread() % kPanelChunks;
  const Value first_row = (tile.is_transposed ? origin.depth : origin.outer) + row;
  const Value first_chunk = (tile.is_transposed ? origin.outer : origin.depth) / lanes + chunk;
  const auto within = [&](Value position, const Extent& extent, int tile_size) {
    return !may_overhang_ && extent.KnownFactor() % tile_size == 0 ? Value()
                                                                   : position < b.Int(extent, kI32);
  };

  const auto held = std::make_shared<std::vector<HeldChunk>>();
  for (int columns = 0; columns < tile.columns(); columns += tile.panel_columns()) {
    for (int rows = 0; rows < tile.rows(); rows += rows_at_once) {
      Value is_inside;
      if (rows + rows_at_once > tile.rows()) is_inside = row < tile.rows() - rows;
      if (columns + tile.panel_columns() > tile.columns()) {
        is_inside = Both(is_inside, chunk * lanes < tile.columns() - columns);
      }
      const Value column = first_chunk * lanes + columns;
      Scope scope(b, terms_, 1);
      scope.Bind(kBatchSlot, origin.batch);
      scope.Bind(factor_.rows().slot, first_row, rows);
      scope.Bind(kChunkSlot, first_chunk, columns / lanes);
      scope.Restrict(within(first_row + rows, factor_.rows().extent, tile.rows()));
      scope.Restrict(within(column, factor_.columns().extent, tile.columns()));
      scope.Restrict(Both(is_wanted, is_inside));
      if (origin.group_begin) scope.Restrict(first_row + rows >= origin.group_begin);
      const Value offset = tile.Offset(row, chunk * lanes, rows, columns);
      if (run_) {
        Run::Loaded loaded = run_->Load(scope);
        held->push_back({std::move(scope), std::move(loaded), offset, is_inside});
      } else {
        const Value bytes = Select(scope.Mask(), BytesOfChunk(b, factor_, column), 0);
        CopyChunk(b, tile.shared.Address(offset), terms_[factor_.value].id, scope(chunk_offset_),
                  bytes, is_inside);
      }
    }
  }
  const bool is_ragged =
      factor_.has_grouped_depth() || factor_.depth.extent.KnownFactor() % tile.depth != 0;
  return [this, held, is_ragged, shared = tile.shared] {
    for (auto& [scope, loaded, offset, is_inside] : *held) {
      const Value words = run_->Words(scope, loaded);
      shared.Store(offset, is_ragged ? Select(scope.Mask(), words, 0) : words, is_inside);
    }
  };
}

// The loop starts early, with steps that only fill, so that the code of a fill appears once.
void RunStaged(ir::Builder& b, const StagedLoop& loop) {
  const bool is_asynchronous = HasAsynchronousCopies(b.target());
  const auto await = [&](const std::string& instruction) {
    if (is_asynchronous) b.Assembly(instruction);
    b.Barrier();
  };
  const int ahead = loop.stages - 1;
  const ir::Variable filled = b.Var(Int32(b, 0));
  b.For(loop.begin - ahead, loop.end, 1, [&](Value step) {
    const Value stage = filled.Get();
    const Value next = Select(Eq(stage, ahead), 0, stage + 1);
    await(Format("cp.async.wait_group {};", ahead - 1));
    const Remainder remainder = loop.fill(step + ahead, stage, step + ahead < loop.end);
    if (is_asynchronous) b.Assembly("cp.async.commit_group;");
    b.If(step >= loop.begin, [&] { loop.use(step, next); });
    remainder();
    filled.Set(next);
  });
  await("cp.async.wait_all;");
}

}  // namespace kiln::cuda
