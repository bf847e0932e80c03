#pragma once

#include "kiln/codegen/lower/lowering.h"

// Complex matrices as real ones, in which each element has become a small block.
namespace kiln {

// A block's size, or a place in it.
struct Cell {
  int row;
  int column;
};

Shape InBlocks(Shape shape, Cell size);
// The tensor of `shape` that takes one place of each block.
TermId EntryOfBlocks(Lowering& lowering, const Tensor& blocks, const Shape& shape, Cell size,
                     Cell place);

// The block is (re im). That is how a complex tensor lies in memory, so one that does is not
// copied.
Tensor PartsAlongRows(Lowering& lowering, const Tensor& x);
// The block is (re; im).
Tensor PartsAlongColumns(Lowering& lowering, const Tensor& x);
// The block is (re im; -im re), by which a row (re im) is multiplied as by the complex number.
Tensor AsRotations(Lowering& lowering, const Tensor& x);

}  // namespace kiln
