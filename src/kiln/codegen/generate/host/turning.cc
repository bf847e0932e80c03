#include "kiln/codegen/generate/host/turning.h"

#include <algorithm>
#include <bit>

#include "kiln/codegen/generate/host/loops.h"
#include "kiln/codegen/generate/sweep_state.h"

namespace kiln {
namespace {

using ir::Value;

// One of the log2(side) rounds that transpose each square of `side` by `side` pieces.
Tuple Interleave(const Tuple& square, int piece, int side) {
  const int count = square.size();
  Tuple result;
  for (int i = 0; i < count; ++i) {
    const int row = i / piece % side;
    std::vector<int> lanes(count);
    for (int lane = 0; lane < count; ++lane) {
      const int column = lane / piece % side;
      lanes[lane] = lane + ((row % 2 * side + column) / 2 - column) * piece + column % 2 * count;
    }
    const int source = i + (row / 2 - row) * piece;
    result.push_back(Shuffle(std::array{square[source], square[source + side / 2 * piece]}, lanes));
  }
  return result;
}

}  // namespace

// A shuffle is one instruction if it moves whole 16-byte pieces of a register, or stays within
// them.
Tuple Turn(Tuple square) {
  constexpr int kLargestUnrolled = 8;  // For more, a loop takes LLVM a quarter of the time.
  const int count = square.size();
  const int within = std::min(count, 16 / SizeOf(square[0].dtype()));
  ir::Builder& b = square[0].builder();
  for (const auto [piece, side] : {std::array{within, count / within}, {1, within}}) {
    const int rounds = std::countr_zero<unsigned>(side);
    if (count <= kLargestUnrolled) {
      for (int round = 0; round < rounds; ++round) square = Interleave(square, piece, side);
      continue;
    }
    std::vector<ir::Variable> rows;
    for (const Value row : square) rows.push_back(b.Var(row));
    const auto read = [&] { std::ranges::transform(rows, square.begin(), &ir::Variable::Get); };
    b.For(0, rounds, 1, [&](Value /*round*/) {
      read();
      square = Interleave(square, piece, side);
      for (int i = 0; i < count; ++i) rows[i].Set(square[i]);
    });
    read();
  }
  return square;
}

int SideOfSquares(const Cpu& cpu, int lanes, int element_bytes) {
  return std::min({lanes, cpu.vector_bytes / element_bytes, 16});
}

TurnedRows::TurnedRows(Terms& terms, KernelBuilder& builder, const FusedKernel& kernel, int lanes,
                       int block_columns)
    : b_(builder), kernel_(kernel), lanes_(lanes), block_columns_(block_columns) {
  for (const Sweep& sweep : kernel.sweeps) {
    streams_.emplace_back();
    for (const TermId id : terms.Find(RootsOf(sweep.stages), TermKind::kLoad)) {
      const Term load = terms[id];
      if (load.operands[0] == Terms::kTrue) Add(terms, load.id, load.index, id);
    }
    for (const Stage& stage : sweep.stages) {
      for (const Store& store : stage.stores) {
        if (store.needed) Add(terms, store.buffer, store.offset, std::nullopt);
      }
    }
  }
}

void TurnedRows::Add(Terms& terms, BufferId buffer, const Index& offset,
                     std::optional<TermId> load) {
  Index start = offset.constant;
  Extent pitch;
  Extent step;
  for (const auto& [atom, weight] : offset.addends) {
    const AxisSet axes = terms.AxesOf(atom);
    if (terms.IsPicked(atom)) return;
    if ((axes & (AxisBit(kLaneSlot) | AxisBit(kColumnSlot))) == 0) {
      start.addends.push_back({atom, weight});
    } else if (terms[atom].kind == TermKind::kAxis) {
      (axes == AxisBit(kLaneSlot) ? pitch : step) = weight;
    } else {
      return;
    }
  }
  if (step != 1 || pitch == 0 || pitch == 1) return;

  Stream stream{buffer, offset, terms.ValueOf(start), pitch, {}, load};
  const Extent& length = kernel_.sweeps[streams_.size() - 1].length;
  for (size_t sweep = 0; load && sweep + 1 < streams_.size(); ++sweep) {
    const auto earlier = std::ranges::find(streams_[sweep], load, &Stream::load);
    if (earlier == streams_[sweep].end() || kernel_.sweeps[sweep].length != length) continue;
    stream.scratch = earlier->scratch;
    stream.is_repeated = true;
  }
  if (!stream.is_repeated) {
    stream.scratch = b_.ThreadScratch(b_.plan().ElementType(buffer), block_columns_ * lanes_);
  }
  streams_.back().push_back(std::move(stream));
}

// The last row stands in for those that do not exist.
void TurnedRows::ForSquares(const Scope& rows, const Block& block, const Stream& stream,
                            const SquareVisitor& visit) const {
  const int side =
      SideOfSquares(b_.target().cpu(), lanes_, SizeOf(b_.plan().ElementType(stream.buffer)));
  const Value start = rows.Nested()(stream.start);
  b_.For(b_.Int(0), block.rows, side, [&](Value first_row) {
    Tuple starts;
    for (int i = 0; i < side; ++i)
      starts.push_back(start + Min(first_row + i, block.rows - 1) * b_.Int(stream.pitch));
    ForChunks(Scope(b_, rows.terms(), side), kernel_.sweeps[block.sweep].length, block.first / side,
              (block.last + (side - 1)) / side, [&](Scope& columns, Value chunk) {
                visit(Map(starts, [&](Value row) { return row + chunk * side; }),
                      (chunk * side - block.first) * lanes_ + first_row, columns.Mask());
              });
  });
}

void TurnedRows::Fill(const Scope& rows, const Block& block) const {
  const Extent& length = kernel_.sweeps[block.sweep].length;
  for (const Stream& stream : streams_[block.sweep]) {
    if (!stream.load) continue;
    const auto fill = [&](std::span<const Value> offsets, Value corner, Value mask) {
      const int side = offsets.size();
      Tuple square;
      for (const Value offset : offsets)
        square.push_back(b_.Load(b_.Bind(stream.buffer), offset, side, {.mask = mask}));
      square = Turn(std::move(square));
      for (int i = 0; i < side; ++i) b_.Store(stream.scratch, corner + i * lanes_, square[i]);
    };
    b_.If(stream.is_repeated ? b_.Int(length) > block_columns_ : Value(),
          [&] { ForSquares(rows, block, stream, fill); });
  }
}

void TurnedRows::Read(Scope& step, const Block& block, Value column) const {
  for (const Stream& stream : streams_[block.sweep]) {
    if (stream.load)
      step.Define(*stream.load, b_.Load(stream.scratch, (column - block.first) * lanes_, lanes_));
  }
}

void TurnedRows::Write(std::vector<PendingStore>& stores, const Block& block, Value column) const {
  for (const Stream& stream : streams_[block.sweep]) {
    if (stream.load) continue;
    const auto pending = std::ranges::find_if(stores, [&](const PendingStore& x) {
      return x.store.needed && x.store.buffer == stream.buffer && x.store.offset == stream.offset;
    });
    b_.Store(stream.scratch, (column - block.first) * lanes_, Splat(pending->value, lanes_));
    stores.erase(pending);
  }
}

void TurnedRows::Drain(const Scope& rows, const Block& block) const {
  for (const Stream& stream : streams_[block.sweep]) {
    if (stream.load) continue;
    ForSquares(rows, block, stream, [&](std::span<const Value> offsets, Value corner, Value mask) {
      const int side = offsets.size();
      Tuple square;
      for (int i = 0; i < side; ++i)
        square.push_back(b_.Load(stream.scratch, corner + i * lanes_, side));
      square = Turn(std::move(square));
      // Backwards, so that the last row overwrites what its stand-ins stored.
      for (int i = side; i-- > 0;)
        b_.Store(b_.Bind(stream.buffer), offsets[i], square[i], {.mask = mask});
    });
  }
}

void TurnedRows::Prefetch(Scope& rows, const Block& block, Value column) const {
  const Sweep& sweep = kernel_.sweeps[block.sweep];
  const Value row = column & (lanes_ - 1);
  const Value ends_sweep =
      sweep.reverse ? Eq(block.first, 0) : Eq(block.last, b_.Int(sweep.length));
  for (const Stream& stream : streams_[block.sweep]) {
    if (stream.is_repeated) continue;
    const Value pitch = b_.Int(stream.pitch);
    Value start = rows(stream.start);
    if (stream.load) {
      start = start + Select(ends_sweep, pitch * lanes_ - block.first,
                             b_.Int(sweep.reverse ? -block_columns_ : block_columns_));
    }
    b_.Prefetch(b_.Bind(stream.buffer), start + row * pitch + (column - row));
  }
}

}  // namespace kiln
