#pragma once

#include "kiln/base/rounding.h"
#include "kiln/codegen/ir/builder.h"

// Shared memory, and the one layout that every product keeps its operands in.
namespace kiln::cuda {

using ir::Value;

inline constexpr int kChunkBytes = 16;
inline constexpr int kPanelBytes = 128;

inline Value Int32(ir::Builder& b, int64_t number) { return b.Constant(kI32, number); }

// It also orders the warp's accesses to memory.
inline void MeetWarp(ir::Builder& b) { b.Assembly("bar.warp.sync 0xffffffff;"); }

// The shuffle shows the assembler that the whole warp has one value.
inline Value WarpOfBlock(ir::Builder& b) { return WarpShuffle(b.Thread() >> 5, 0); }

// All of a block's shared memory. Offsets count bytes, and an access is aligned to its size.
class SharedBytes {
 public:
  SharedBytes(ir::Builder& builder, int size);

  int size() const { return size_; }
  Value Address(Value offset) const;
  Value Load(Value offset, DType dtype, int lanes, Value mask = {}) const;
  void Store(Value offset, Value value, Value mask = {}) const;

 private:
  ir::MemoryId memory_;
  int size_;
};

// A piece of an operand: `outer` positions of the result by `depth` terms of the sum. Its rows are
// cut into panels of 128 bytes, and the 16-byte chunks of a panel's row r are permuted by xor with
// r mod 8. The copy engine writes this layout, wgmma reads it, and no access has a bank conflict.
struct TileShape {
  DType dtype = kBF16;
  int outer = 0;
  int depth = 0;
  bool is_transposed = false;  // Its rows run along the outer axis.

  int rows() const { return is_transposed ? depth : outer; }
  int columns() const { return is_transposed ? outer : depth; }
  int panel_columns() const { return kPanelBytes / SizeOf(dtype); }
  int panels() const { return CeilDiv(columns(), panel_columns()); }
  int panel_bytes() const { return rows() * kPanelBytes; }
  int bytes() const { return panels() * panel_bytes(); }
};

struct Tile : TileShape {
  Tile(const TileShape& shape, const SharedBytes& shared, Value start)
      : TileShape(shape), shared(shared), start(start) {}

  // Where an element is. Adding `row_plus` and `column_plus` must not carry within 8 rows or within
  // a panel, so that unrolled accesses differ by constants.
  Value Offset(Value row, Value column, int row_plus = 0, int column_plus = 0) const;

  SharedBytes shared;
  Value start;  // A multiple of 1024.
};

}  // namespace kiln::cuda
