#pragma once

#include <functional>
#include <span>
#include <vector>

#include "kiln/codegen/plan_builder.h"

namespace kiln {

// Rows that are a power of two apart share a set of the first-level cache, which has eight ways.
inline constexpr int kMostTileRows = 8;

// The part of a result that is summed in registers.
struct TileShape {
  int rows = 0;
  int vectors = 0;
  int lanes = 0;

  int columns() const { return vectors * lanes; }
};

// A register's lanes, or fewer if the axis is shorter.
int LanesFor(const Target& target, DType dtype, const Extent& length);
// The tile that covers so many rows and columns in the least time. `vectors` fixes its width.
TileShape ChooseTile(const Target& target, DType dtype, const Extent& rows, const Extent& columns,
                     std::optional<int> vectors = std::nullopt);
// The fewest rows a tile can have without there being more tiles than with `most`.
int EvenTileRows(const Extent& rows, int most);

// A tile of sums of products, which start at zero.
class RegisterTile {
 public:
  RegisterTile(KernelBuilder& builder, DType dtype, const TileShape& shape);

  // Adds left(i) * right[j] to each sum. `left` is asked as late as can be, to spare registers.
  void Add(const std::function<ir::Value(int)>& left, std::span<const ir::Value> right) const;
  ir::Value Sum(int row, int vector) const { return sums_[row * shape_.vectors + vector].Get(); }
  // Adds the sums to the tile at `corner`, or replaces it if `is_first`.
  void Flush(ir::MemoryId memory, ir::Value corner, int64_t pitch, ir::Value is_first) const;

 private:
  KernelBuilder& b_;
  TileShape shape_;
  std::vector<ir::Variable> sums_;
};

}  // namespace kiln
