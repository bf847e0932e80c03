#include "kiln/codegen/product/cuda/multiply.h"

#include <array>

namespace kiln::cuda {
namespace {

// One tensor instruction sums over this many bytes of each row.
constexpr int kInstructionBytes = 32;

int InstructionDepth(DType dtype) { return kInstructionBytes / SizeOf(dtype); }

Value Pick(Value source, std::vector<int> lanes) {
  return ir::Shuffle({&source, 1}, std::move(lanes));
}

// A thread's two rows or columns of a fragment, for each of the terms in a chunk.
std::vector<Value> LoadPairs(const Tile& tile, Value outer, int outer_plus, int apart, Value depth,
                             int depth_plus) {
  const int count = kChunkBytes / SizeOf(tile.dtype);
  const auto load = [&](Value offset, int lanes) {
    return tile.shared.Load(offset, tile.dtype, lanes);
  };
  std::vector<Value> pairs;
  if (!tile.is_transposed) {
    const std::array rows{load(tile.Offset(outer, depth, outer_plus, depth_plus), count),
                          load(tile.Offset(outer, depth, outer_plus + apart, depth_plus), count)};
    for (int k = 0; k < count; ++k) pairs.push_back(Shuffle(rows, {k, count + k}));
    return pairs;
  }
  for (int k = 0; k < count; ++k) {
    const auto at = [&](int plus) {
      return tile.Offset(depth, outer, depth_plus + k, outer_plus + plus);
    };
    pairs.push_back(apart == 1 ? load(at(0), 2)
                               : ir::Concat(std::array{load(at(0), 1), load(at(apart), 1)}));
  }
  return pairs;
}

// `rows` holds, for each strip, the pairs that meet one chunk of the right operand.
void AddChunk(const Sums& sums, const std::vector<std::vector<Value>>& rows, const Slice& right,
              Value depth, int depth_plus) {
  const Value column = right.first + sums.own_column();
  for (int fragment = 0; fragment < sums.fragments(); ++fragment) {
    const std::vector<Value> columns =
        LoadPairs(right.tile, column, fragment * kFragmentColumns, 1, depth, depth_plus);
    for (size_t k = 0; k < columns.size(); ++k) {
      for (int strip = 0; strip < sums.strips(); ++strip) {
        const ir::Variable& sum = sums.at(strip, fragment);
        sum.Set(
            MulAdd(Pick(rows[strip][k], {0, 0, 1, 1}), Pick(columns[k], {0, 1, 0, 1}), sum.Get()));
      }
    }
  }
}

std::vector<std::vector<Value>> LoadStrips(const Sums& sums, const Slice& left, Value depth,
                                           int depth_plus) {
  const Value row = left.first + sums.own_row();
  std::vector<std::vector<Value>> rows(sums.strips());
  for (int strip = 0; strip < sums.strips(); ++strip) {
    rows[strip] = LoadPairs(left.tile, row, strip * kStripRows, 8, depth, depth_plus);
  }
  return rows;
}

void MultiplyScalars(const Sums& sums, const Slice& left, const Slice& right) {
  ir::Builder& b = left.first.builder();
  const auto add_chunk = [&](Value depth) {
    AddChunk(sums, LoadStrips(sums, left, depth, 0), right, depth, 0);
  };
  b.For(0, left.tile.depth, kChunkBytes / SizeOf(left.tile.dtype), add_chunk,
        /*unroll=*/sums.dtype() == kF32 ? 8 : 2);
}

// Each term of the left operand comes from the thread that holds its column.
void MultiplyScalars(const Sums& sums, std::span<const Value> left, const Tile& right) {
  ir::Builder& b = right.start.builder();
  const int count = kChunkBytes / SizeOf(right.dtype);
  for (int depth = 0; depth < right.depth; depth += count) {
    std::vector<Value> pairs;
    for (int k = depth; k < depth + count; ++k) {
      const int holder = k % kFragmentColumns / 2;
      pairs.push_back(WarpShuffle(Pick(left[k / kFragmentColumns], {k % 2, 2 + k % 2}),
                                  (b.LaneOfWarp() & ~3) + holder));
    }
    AddChunk(sums, {pairs}, {right, Int32(b, 0)}, Int32(b, 0), depth);
  }
}

// Adds two terms for each of a row's four threads, which must not pass the same `depth`. The rows
// are as in AddChunk.
void AddDoubles(const Sums& sums, const std::vector<std::vector<Value>>& rows, const Slice& right,
                Value depth, int depth_plus) {
  ir::Builder& b = depth.builder();
  const Value column = right.first + (b.LaneOfWarp() >> 2);
  const ir::Matrices matrices{{kF64}, {kF64}, b.target().level >= 90 ? 16 : 8, /*depth=*/4};
  for (int fragment = 0; fragment < sums.fragments(); fragment += 2) {
    const std::vector<Value> columns = LoadPairs(right.tile, column, fragment * kFragmentColumns,
                                                 kFragmentColumns, depth, depth_plus);
    for (size_t k = 0; k < columns.size(); ++k) {
      for (int i = 0; i < 2 * sums.strips(); ++i) {
        b.Matrix(ir::Opcode::kMultiplyFragments, matrices, {&sums.at(i / 2, fragment + i % 2), 1},
                 std::array{rows[i / 2][k], Lane(columns[k], i % 2)});
      }
    }
  }
}

// A thread takes four neighbouring terms of each 16, which keeps its loads wide.
void MultiplyDoubles(const Sums& sums, const Slice& left, const Slice& right) {
  const Value own = (left.first.builder().LaneOfWarp() & 3) * 4;
  for (int depth = 0; depth < left.tile.depth; depth += 16) {
    for (const int plus : {depth, depth + 2}) {
      AddDoubles(sums, LoadStrips(sums, left, own, plus), right, own, plus);
    }
  }
}

void MultiplyDoubles(const Sums& sums, std::span<const Value> left, const Tile& right) {
  ir::Builder& b = right.start.builder();
  for (int i = 0; i < std::ssize(left); ++i) {
    AddDoubles(sums, {{Pick(left[i], {0, 2}), Pick(left[i], {1, 3})}}, {right, Int32(b, 0)},
               (b.LaneOfWarp() & 3) * 2, i * kFragmentColumns);
  }
}

// Where a thread's row is, of the four matrices that LoadMatrices takes.
Value MatrixRow(const Slice& slice, int outer_plus, int depth_plus, bool is_left) {
  const Tile& tile = slice.tile;
  const Value lane = slice.first.builder().LaneOfWarp();
  const Value fast = (lane >> 3) & 1;
  const Value slow = lane >> 4;
  const Value outer = slice.first + (is_left ? fast : slow) * 8;
  const int chunk_depth = kChunkBytes / SizeOf(tile.dtype);
  const Value depth = (is_left ? slow : fast) * chunk_depth;
  return tile.shared.Address(tile.is_transposed
                                 ? tile.Offset(depth + (lane & 7), outer, depth_plus, outer_plus)
                                 : tile.Offset(outer + (lane & 7), depth, outer_plus, depth_plus));
}

// 16 positions by one instruction's depth, as four 8 by 8 matrices. A left operand wants them with
// the outer axis fastest; a right one is two fragments, and wants the depth fastest.
Value LoadMatrices(const Slice& slice, int outer_plus, int depth_plus, bool is_left) {
  ir::Builder& b = slice.first.builder();
  const Value row = MatrixRow(slice, outer_plus, depth_plus, is_left);
  const ir::Variable words = b.Var(b.Bits({kU32, 4}, 0));
  b.Matrix(ir::Opcode::kLoadMatrices, {.left = {.is_transposed = slice.tile.is_transposed}},
           {&words, 1}, {&row, 1});
  return words.Get();
}

// `strips` holds the left operand's words for one instruction's depth.
void AddInstructionDepth(const Sums& sums, std::span<const Value> strips, DType left_type,
                         const Slice& right, int depth) {
  for (int fragment = 0; fragment < sums.fragments(); fragment += 2) {
    const Value words = LoadMatrices(right, fragment * kFragmentColumns, depth, /*is_left=*/false);
    for (int strip = 0; strip < sums.strips(); ++strip) {
      for (const int half : {0, 1}) {
        MultiplyFragment(sums.at(strip, fragment + half), strips[strip], left_type,
                         Lanes(words, 2 * half, 2), right.tile.dtype);
      }
    }
  }
}

Value WordsOfStrip(std::span<const Value> fragments, int depth) {
  return Bitcast(Concat(fragments.subspan(depth / kFragmentColumns, 2)), kU32);
}

// The low word of a wgmma descriptor: the address and, for a transposed tile, the distance between
// panels, both in chunks.
Value Descriptor(const Tile& tile, Value first) {
  const Value skipped =
      tile.is_transposed ? (first >> 6) * tile.panel_bytes() : first * kPanelBytes;
  const int leading = tile.is_transposed ? tile.panel_bytes() / kChunkBytes : 1;
  return ((tile.shared.Address(tile.start + skipped) & 0x3ffff) >> 4) | (leading << 16);
}

ir::Matrices::Side SideOf(const Tile& tile) {
  return {tile.dtype, tile.is_transposed, tile.panel_bytes()};
}

}  // namespace

std::string_view NameOf(Unit unit) {
  if (unit == Unit::kScalar) return "multiply-add";
  return unit == Unit::kWarp ? "mma.sync" : "wgmma";
}

Sums::Sums(Value thread, DType dtype, int rows, int columns)
    : thread_(thread), fragments_(columns / kFragmentColumns) {
  ir::Builder& b = thread.builder();
  for (int i = 0; i < rows / kStripRows * fragments_; ++i) {
    variables_.push_back(b.Var(b.Bits({dtype, 4}, 0)));
  }
}

Value PairedThread(ir::Builder& builder) {
  const Value lane = builder.LaneOfWarp();
  return (lane & 0b11001) | ((lane & 2) << 1) | ((lane & 4) >> 1);
}

void Sums::Clear() const {
  for (const ir::Variable& variable : variables_) variable.Set(0);
}

void Sums::Change(const std::function<Value(Value)>& change) const {
  for (const ir::Variable& four : variables_) four.Set(change(four.Get()));
}

void Sums::MoveInto(const Sums& others) const {
  for (size_t i = 0; i < variables_.size(); ++i) {
    others.variables_[i].Set(others.variables_[i].Get() + variables_[i].Get());
  }
  Clear();
}

void MultiplyFragment(const ir::Variable& sum, Value left, DType left_type, Value right,
                      DType right_type) {
  left.builder().Matrix(
      ir::Opcode::kMultiplyFragments,
      {.left = {left_type}, .right = {right_type}, .depth = InstructionDepth(left_type)}, {&sum, 1},
      std::array{left, right});
}

Value LoadFragments(const Tile& strip, int column) {
  const Slice slice{strip, Int32(strip.start.builder(), 0)};
  return Bitcast(LoadMatrices(slice, 0, column, /*is_left=*/true), strip.dtype);
}

void StoreFragments(const Tile& strip, int column, Value lanes) {
  ir::Builder& b = lanes.builder();
  const Value row = MatrixRow({strip, Int32(b, 0)}, 0, column, /*is_left=*/true);
  b.Matrix(ir::Opcode::kStoreMatrices, {}, {}, std::array{row, Bitcast(lanes, kU32)});
}

void Multiply(Unit unit, const Sums& sums, const Slice& left, const Slice& right, bool replaces) {
  if (unit == Unit::kWarpGroup) {
    std::vector descriptors{Descriptor(right.tile, right.first)};
    for (int strip = 0; strip < sums.strips(); ++strip) {
      descriptors.push_back(Descriptor(left.tile, (left.first & -kGroupRows) + strip * kGroupRows));
    }
    return left.first.builder().Matrix(ir::Opcode::kMultiplyTiles,
                                       {.left = SideOf(left.tile),
                                        .right = SideOf(right.tile),
                                        .depth = right.tile.depth,
                                        .replaces = replaces},
                                       sums.variables(), descriptors);
  }
  if (replaces) sums.Clear();
  if (unit == Unit::kScalar) return MultiplyScalars(sums, left, right);
  if (sums.dtype() == kF64) return MultiplyDoubles(sums, left, right);
  for (int depth = 0; depth < left.tile.depth; depth += InstructionDepth(left.tile.dtype)) {
    std::vector<Value> strips(sums.strips());
    for (int strip = 0; strip < sums.strips(); ++strip) {
      strips[strip] = LoadMatrices(left, strip * kStripRows, depth, /*is_left=*/true);
    }
    AddInstructionDepth(sums, strips, left.tile.dtype, right, depth);
  }
}

void Multiply(Unit unit, const Sums& sums, std::span<const Value> left, const Tile& right) {
  if (unit == Unit::kScalar) return MultiplyScalars(sums, left, right);
  if (sums.dtype() == kF64) return MultiplyDoubles(sums, left, right);
  const Value zero = Int32(right.start.builder(), 0);
  std::vector operands{Descriptor(right, zero)};
  for (int depth = 0; depth < right.depth; depth += InstructionDepth(right.dtype)) {
    operands.push_back(WordsOfStrip(left, depth));
    if (unit == Unit::kWarp) {
      AddInstructionDepth(sums, {&operands.back(), 1}, right.dtype, {right, zero}, depth);
    }
  }
  if (unit != Unit::kWarpGroup) return;
  zero.builder().Matrix(ir::Opcode::kMultiplyTiles,
                        {.left = {right.dtype}, .right = SideOf(right), .depth = right.depth},
                        sums.variables(), operands);
}

void AddWeighted(Unit unit, const Sums& sums, std::span<const Value> left, const Tile& right) {
  constexpr int kMostBytesApart = 512;  // Of a row.
  if (SizeOf(right.dtype) < 4 || sums.columns() * SizeOf(sums.dtype()) > kMostBytesApart) {
    return Multiply(unit, sums, left, right);
  }
  const Sums own(right.start.builder().LaneOfWarp(), sums.dtype(), kStripRows, sums.columns());
  Multiply(unit, own, left, right);
  own.MoveInto(sums);
}

void AwaitProducts(ir::Builder& builder, int pending, std::span<const ir::Variable> variables) {
  builder.Matrix(ir::Opcode::kAwaitTiles, {.pending = pending}, variables);
}

}  // namespace kiln::cuda
