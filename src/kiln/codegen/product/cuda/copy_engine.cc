#include "kiln/codegen/product/cuda/copy_engine.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kiln/base/format.h"

namespace kiln::cuda {
namespace {

constexpr int kMostWriters = 2;

// Several reading groups need more than their share of the registers, and only whole groups can
// trade.
bool TradesRegisters(const Roles& roles) { return roles.reading_warps > kGroupWarps; }

// Registers are dealt out 8 at a time.
int ReaderRegisters(const Roles& roles) {
  constexpr int kAllOfAThread = 512;  // If one warp group had the whole file.
  const int readers = roles.reading_warps / kGroupWarps;
  const int at_start = kAllOfAThread / (readers + 1) / 8 * 8;
  return (at_start * (readers + 1) - roles.writer_registers) / readers / 8 * 8;
}

void MeetCluster(ir::Builder& b) { b.Assembly("barrier.cluster.arrive; barrier.cluster.wait;"); }

}  // namespace

// Unlike a test of the lane, this tells the assembler that one thread runs the branch.
void InOneThread(ir::Builder& b, const std::function<void()>& body) {
  const ir::Variable is_elected = b.Var(Int32(b, 0));
  b.Assembly("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}", {&is_elected, 1});
  b.If(Ne(is_elected.Get(), 0), body);
}

Turns::Turns(ir::Builder& b, Value warp, int warps) : b_(b) {
  if (warps <= kGroupWarps) return;
  group_ = warp >> 2;
  b.If(Eq(group_, 1), [&] { Pass(); });
}

// Group 0 waits on barrier 1, and group 1 on barrier 2.
void Turns::Meet(std::string_view instruction, int sign) const {
  if (!group_) return;
  const Value barrier = sign > 0 ? group_ + 1 : 2 - group_;
  b_.Assembly(Format("{} %0, {};", instruction, 2 * kGroupWarps * 32), {}, {&barrier, 1});
}

Ring::Ring(ir::Builder& b, const SharedBytes& shared, const Layout& layout, int reading_warps,
           int cluster, int copying_threads)
    : b_(b), shared_(shared), layout_(layout), cluster_(cluster), turn_(b.Var(b.Bits({kU32}, 0))) {
  b.If(b.Thread() < layout.stages, [&] {
    const Value turn = Convert(b.Thread(), kU32);
    b.Assembly(Format("mbarrier.init.shared::cta.b64 [%0], {}; mbarrier.init.shared::cta.b64 [%1], "
                      "{}; fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;",
                      1 + copying_threads, reading_warps * cluster),
               {}, std::array{Barrier(turn, true), Barrier(turn, false)});
  });
}

Value Ring::Barrier(Value turn, bool is_full) const {
  const Value stage = Convert(turn % layout_.stages, kI32);
  return shared_.Address(stage * kBarrierBytes + (layout_.barriers + (is_full ? 0 : 8)));
}

// A new barrier counts as having completed an odd phase, so the writer's first round does not wait.
Value Ring::Await(bool is_full) const {
  const Value turn = turn_.Get();
  const Value parity = (turn / layout_.stages + (is_full ? 0 : 1)) & 1;
  b_.Assembly(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
      "@!done bra again;}",
      {}, std::array{Barrier(turn, is_full), parity});
  turn_.Set(turn + 1);
  return Convert(turn % layout_.stages, kI32) * layout_.stage_bytes + layout_.start;
}

Ring::Claim Ring::ClaimNext() const {
  const Value barrier = Barrier(turn_.Get(), true);
  return {Await(false), barrier};
}

Ring::Claim Ring::ClaimNext(int bytes) const {
  const Claim claim = ClaimNext();
  Expect(claim, bytes);
  return claim;
}

void Ring::Expect(const Claim& claim, int bytes) const {
  b_.Assembly(Format("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {};", bytes), {},
              {&claim.barrier, 1});
}

void Ring::ArriveAfterCopies(const Claim& claim) const {
  b_.Assembly("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", {}, {&claim.barrier, 1});
}

void Ring::Skip(Value stages) const { turn_.Set(turn_.Get() + Convert(stages, kU32)); }

Value Ring::AwaitNext() const { return Await(true); }

void Ring::Release(int before, Value condition) const {
  Arrive(before, Both(condition, b_.LaneOfWarp() < cluster_), b_.LaneOfWarp());
}

void Ring::ReleaseAlone() const {
  for (int rank = 0; rank < cluster_; ++rank) Arrive(0, b_.Bits({kBool}, 1), Int32(b_, rank));
}

void Ring::Arrive(int before, Value condition, Value rank) const {
  const std::array operands{Barrier(turn_.Get() - (before + 1), false), condition, rank};
  b_.Assembly(Format("{{.reg .pred p; .reg .b32 remote; setp.ne.u32 p, %1, 0; {}}}",
                     cluster_ == 1 ? "@p mbarrier.arrive.shared::cta.b64 _, [%0];"
                                   : "@p mapa.shared::cluster.u32 remote, %0, %2; "
                                     "@p mbarrier.arrive.shared::cluster.b64 _, [remote];"),
              {}, operands);
}

Ring RingPlacer::Add(int stage_bytes, int stages) {
  barriers_ -= stages * Ring::kBarrierBytes;
  const int start = std::exchange(end_, end_ + stages * stage_bytes);
  return {b_, shared_, {start, stage_bytes, stages, barriers_}, reading_warps_};
}

TileCopier::TileCopier(KernelBuilder& b, Terms& terms, const Factor& factor, const TileShape& shape,
                       int sharers)
    : b_(b),
      terms_(terms),
      shape_(shape),
      sharers_(sharers),
      box_rows_(shape.rows() / sharers),
      has_grouped_depth_(factor.has_grouped_depth()) {
  PlanBuilder& plan = b.plan();
  const StridedMatrices matrices = *AsStrided(terms, factor);
  const Extent& rows = factor.rows().extent;
  // Rows past the result's edge may hold anything, since they meet no others.
  if (!shape.is_transposed && sharers == 1 && rows.IsConstant()) {
    box_rows_ = std::min<int64_t>(box_rows_, RoundUp(Typical(rows), 8));
  }
  plan.Require(INT32_MAX - 1 - matrices.last_start, "an operand of a product is too large");
  matrix_ = terms.Cast(terms.ValueOf(matrices.start), kI32);
  Extent count = matrices.last_start.IsConstant() ? matrices.last_start + 1 : INT32_MAX;
  // A matrix then starts at every row, and the engine gives 0 for its rows of negative number.
  if (has_grouped_depth_) count = rows;
  map_ = b.MapTensor(
      matrices.buffer,
      {plan.Max(factor.columns().extent, 1), plan.Max(rows, 1), plan.Max(count, 1)},
      {matrices.row_stride, has_grouped_depth_ ? matrices.row_stride : matrices.unit}, box_rows_);
}

Value TileCopier::MatrixOf(Value batch) const {
  Scope scope(b_, terms_, 1);
  scope.Bind(kBatchSlot, batch);
  return scope(matrix_);
}

void TileCopier::Copy(const Tile& tile, Value matrix, Value outer, Value depth,
                      Value barrier) const {
  const std::string text = Format(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes{} "
      "[%0], [%1, {{%2, %3, %4}}], [%5]{};",
      sharers_ > 1 ? ".multicast::cluster" : "", sharers_ > 1 ? ", %6" : "");
  if (has_grouped_depth_) depth = depth - matrix;
  const Value own_rows = b_.Block() % sharers_ * box_rows_;
  for (int panel = 0; panel < shape_.panels(); ++panel) {
    const Value target = tile.start + own_rows * kPanelBytes + panel * shape_.panel_bytes();
    const Value column = (shape_.is_transposed ? outer : depth) + panel * shape_.panel_columns();
    const Value row = (shape_.is_transposed ? depth : outer) + own_rows;
    b_.Assembly(text, {},
                std::array{tile.shared.Address(target), map_, column, row, matrix, barrier,
                           b_.Bits({kU16}, (1 << sharers_) - 1)});
  }
}

void TileCopier::Store(const Tile& tile, Value matrix, Value row, Value column) const {
  b_.Assembly("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];", {},
              std::array{map_, column, row, matrix, tile.shared.Address(tile.start)});
}

ir::BlockShape Roles::Block() const {
  const int warps =
      reading_warps + (TradesRegisters(*this) || has_writing_group ? kGroupWarps : kMostWriters);
  return {32 * warps, 1, cluster};
}

void Roles::Run(ir::Builder& b, const std::function<void(int)>& write,
                const std::function<void(Value)>& read) const {
  cluster > 1 ? MeetCluster(b) : b.Barrier();
  const Value warp = WarpOfBlock(b);
  // No block may leave while another can still write to it.
  const auto finish = [&] {
    if (cluster > 1) MeetCluster(b);
  };
  const auto be_writer = [&] {
    if (TradesRegisters(*this))
      b.Assembly(Format("setmaxnreg.dec.sync.aligned.u32 {};", writer_registers));
    if (has_writing_group) write(0);
    for (int i = 0; !has_writing_group && i < writers; ++i) {
      b.If(Eq(warp, reading_warps + i), [&] { InOneThread(b, [&] { write(i); }); });
    }
    finish();
  };
  b.If(warp >= reading_warps, be_writer, [&] {
    if (TradesRegisters(*this))
      b.Assembly(Format("setmaxnreg.inc.sync.aligned.u32 {};", ReaderRegisters(*this)));
    read(warp);
    finish();
  });
}

}  // namespace kiln::cuda
