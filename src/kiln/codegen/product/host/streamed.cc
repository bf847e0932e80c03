// A task keeps the sums of all rows for a wide block of columns, and adds a few lines of b at a
// time.

#include "kiln/base/format.h"
#include "kiln/codegen/product/host/operands.h"
#include "kiln/codegen/product/host/result_writer.h"
#include "kiln/codegen/product/host/schedules.h"

namespace kiln {
namespace {

using ir::Value;

constexpr int kTileRows = 4;
// Memory streams best in whole pages.
constexpr int64_t kBlockBytes = 4096;
// Lines that are a power of two apart share a set of the first-level cache, which has eight ways.
constexpr int64_t kLinesAtOnce = 8;
constexpr int64_t kShortestPart = 256;
// The sums in memory take an addition for every few lines, and their error must stay in bounds.
constexpr int64_t kLongestPart = 2048;

}  // namespace

void MultiplyStreamed(Launcher& launcher, const Product& product, const Extent& runs) {
  PlanBuilder& plan = launcher.plan;
  const auto& [batch, m, n, k, dtype, left, right, epilogue, groups, partner, scale] = product;
  const int rows = EvenTileRows(m, kTileRows);
  const int lanes = LanesFor(plan.target(), dtype, n);
  const TileShape tile{
      rows, EvenTileRows(plan.CeilDiv(n, lanes), plan.target().cpu().has_many_registers() ? 4 : 2),
      lanes};
  const Extent panels = plan.CeilDiv(n, tile.columns());
  const int block_panels = EvenTileRows(panels, kBlockBytes / SizeOf(dtype) / tile.columns());
  const Extent blocks = plan.CeilDiv(panels, block_panels);
  const DepthParts parts = DepthParts::Of(plan, k, batch * blocks, plan.target().cpu().cores,
                                          kShortestPart, kLongestPart);
  const TermId a = ReadableLeftOperand(launcher, product, runs);
  const TermId lines = WithLanes(launcher, right, {kNSlot, n}, lanes);
  const Prefetcher prefetch(launcher, lines);
  const ResultWriter writer(launcher, epilogue, batch, m * runs, {kNSlot, n}, lanes, parts.count);

  KernelBuilder b(plan);
  // The sums of a panel are together, row after row.
  const Extent panel_pitch = plan.CeilDiv(m * runs, rows) * rows * tile.columns();
  const ir::MemoryId sums = b.ThreadScratch(dtype, panel_pitch * block_panels);
  b.For(b.FirstTask(), b.LastTask(), 1, [&](Value task) {
    const Value first_panel = task % b.Int(blocks) * block_panels;
    const Value last_panel = Min(first_panel + block_panels, b.Int(panels));
    const Value part = task / b.Int(blocks) % b.Int(parts.count);
    const Span depth = parts.Range(b, part, k);
    Scope scope(b, launcher.terms, lanes);
    scope.Bind(kBatchSlot, task / b.Int(blocks * parts.count));
    const auto corner = [&](Value panel, Value row) {
      return (panel - first_panel) * b.Int(panel_pitch) + row * tile.columns();
    };
    const auto add_tile = [&](Span block, Value panel, Value row) {
      const RegisterTile registers(b, dtype, tile);
      b.For(block.begin, block.end, 1, [&](Value at) {
        Scope step = scope.Nested();
        step.Bind(kKSlot, at);
        std::vector<Value> line;
        for (int j = 0; j < tile.vectors; ++j) {
          Scope chunk = AtChunk(step, n, panel * tile.vectors, j, tile.vectors);
          line.push_back(chunk(lines));
          Scope ahead = chunk.Nested();
          ahead.Bind(kKSlot, at, kLinesAtOnce);
          prefetch(ahead);
        }
        registers.Add([&](int i) { return AtRow(step, {kMSlot, m}, row, i, rows)(a); }, line);
      });
      registers.Flush(sums, corner(panel, row), tile.columns(), Eq(block.begin, depth.begin));
    };
    ForBlocks(b, depth, kLinesAtOnce, [&](Span block) {
      b.For(first_panel, last_panel, 1, [&](Value panel) {
        b.For(b.Int(0), b.Int(m), rows, [&](Value row) { add_tile(block, panel, row); });
      });
    });
    const auto sum = [&](Value row, Value chunk) {
      return b.Load(sums, corner(chunk / tile.vectors, row) + chunk % tile.vectors * lanes, lanes);
    };
    writer.Write(scope, {b.Int(0), b.Int(m)},
                 {first_panel * tile.vectors, last_panel * tile.vectors}, sum, part);
  });
  writer.Launch(b, Format("streamed product, tiles of {}x{}", rows, tile.columns()),
                batch * parts.count * blocks, k, runs);
}

}  // namespace kiln
