#include "kiln/codegen/product/host/register_tile.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kiln/base/rounding.h"
#include "kiln/codegen/tensor/index.h"

namespace kiln {
namespace {

using ir::Value;

constexpr int kMostVectors = 4;
constexpr double kMulAddLatency = 4;
// The time of a load, where that of a multiply-add is 1. Most of it is hidden.
constexpr double kLoadTime = 0.15;

// How much longer an axis gets when it is padded to whole tiles.
double Padding(const Extent& extent, int tile) {
  if (!extent.IsConstant()) return 1;
  const auto length = static_cast<double>(extent.constant());
  return std::ceil(length / tile) * tile / length;
}

}  // namespace

int LanesFor(const Target& target, DType dtype, const Extent& length) {
  const int lanes = target.vector_bytes() / SizeOf(dtype);
  return IsBelow(length, lanes) ? std::bit_ceil(static_cast<uint64_t>(length.constant())) : lanes;
}

TileShape ChooseTile(const Target& target, DType dtype, const Extent& rows, const Extent& columns,
                     std::optional<int> vectors) {
  const Cpu& cpu = target.cpu();
  // Beside the sums and a row of b: an element of a, and its product if that is not fused.
  const int registers = cpu.vector_registers - (cpu.has_fma ? 1 : 2);
  const int lanes = LanesFor(target, dtype, columns);
  TileShape best;
  double least = HUGE_VAL;
  for (int width = vectors.value_or(1); width <= vectors.value_or(kMostVectors); ++width) {
    for (int height = 1; height <= kMostTileRows && (height + 1) * width <= registers; ++height) {
      const double time = Padding(rows, height) * Padding(columns, width * lanes) *
                          std::max(1.0, kMulAddLatency * cpu.vector_units / (height * width)) *
                          (1 + kLoadTime / height + kLoadTime / width);
      if (time < least) best = {height, width, lanes};
      least = std::min(least, time);
    }
  }
  return best;
}

int EvenTileRows(const Extent& rows, int most) {
  if (!rows.IsConstant()) return most;
  const int64_t tiles = CeilDiv(rows.constant(), most);
  return static_cast<int>(CeilDiv(rows.constant(), tiles));
}

RegisterTile::RegisterTile(KernelBuilder& builder, DType dtype, const TileShape& shape)
    : b_(builder), shape_(shape) {
  for (int i = 0; i < shape.rows * shape.vectors; ++i) {
    sums_.push_back(b_.Var(b_.Constant({dtype, shape.lanes}, int64_t{0})));
  }
}

void RegisterTile::Add(const std::function<Value(int)>& left, std::span<const Value> right) const {
  for (int i = 0; i < shape_.rows; ++i) {
    const Value factor = Splat(left(i), shape_.lanes);
    for (int j = 0; j < shape_.vectors; ++j) {
      sums_[i * shape_.vectors + j].Set(MulAdd(factor, right[j], Sum(i, j)));
    }
  }
}

void RegisterTile::Flush(ir::MemoryId memory, Value corner, int64_t pitch, Value is_first) const {
  const auto for_each = [&](const std::function<void(Value offset, ir::Variable sum)>& visit) {
    for (int i = 0; i < shape_.rows; ++i) {
      for (int j = 0; j < shape_.vectors; ++j) {
        visit(corner + (i * pitch + j * shape_.lanes), sums_[i * shape_.vectors + j]);
      }
    }
  };
  b_.If(~is_first, [&] {
    for_each([&](Value offset, ir::Variable sum) {
      sum.Set(sum.Get() + b_.Load(memory, offset, shape_.lanes));
    });
  });
  for_each([&](Value offset, ir::Variable sum) { b_.Store(memory, offset, sum.Get()); });
}

}  // namespace kiln
