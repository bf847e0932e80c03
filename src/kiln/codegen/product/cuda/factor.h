#pragma once

#include <optional>
#include <utility>

#include "kiln/codegen/product/cuda/multiply.h"
#include "kiln/codegen/product/product.h"

// What the schedules need to know of a product's operands.
namespace kiln::cuda {

// Positions are counted in i32.
inline constexpr int64_t kLongestAxis = int64_t{1} << 30;

// Whether it can be a head's size, which tiles hold whole.
inline bool IsHead(const Extent& extent) {
  constexpr int64_t kLargestHead = 1024;
  return extent.AsConstant() > 0 && extent.constant() <= kLargestHead;
}

// Turing's take other shapes, and no bf16.
inline bool HasTensorCores(const Target& target) { return target.level >= 80; }

inline bool HasFp8TensorCores(const Target& target) { return target.level >= 89; }
inline bool IsFp8(DType dtype) { return IsFloat(dtype) && SizeOf(dtype) == 1; }

// An operand, in the dtype in which it is multiplied.
struct Factor {
  TermId value = 0;
  DType dtype = kF32;
  SlotExtent outer;  // The axis that it shares with the result.
  SlotExtent depth;
  bool is_transposed = false;  // Its tiles' rows run along the outer axis.
  // Groups cut an axis, which is then that of its tiles' rows, so that they can start anywhere.
  bool is_grouped = false;

  const SlotExtent& rows() const { return is_transposed ? depth : outer; }
  const SlotExtent& columns() const { return is_transposed ? outer : depth; }
  TileShape Shape(int outer_size, int depth_size) const {
    return {dtype, outer_size, depth_size, is_transposed};
  }
  bool has_grouped_depth() const { return is_grouped && is_transposed; }
  bool is_narrow() const { return SizeOf(dtype) < 4; }
};

bool IsPlainLoad(const Terms& terms, TermId term);
// Whether its neighbours in memory lie along the outer axis.
bool RunsAlongOuter(const Terms& terms, const Factor& factor);
// Whether every value of the term is one of the 16-bit `dtype`.
bool FitsIn(const Terms& terms, TermId term, DType dtype);
// `value` must fit in `dtype`.
Factor MakeFactor(Terms& terms, TermId value, DType dtype, const SlotExtent& outer,
                  const SlotExtent& depth);
// The two operands, for tensor cores if the target has some that are precise enough.
std::pair<Factor, Factor> FactorsOf(Terms& terms, const Target& target, const Product& product);
DType SumType(const Factor& factor);
Unit UnitFor(const Target& target, const Factor& factor, bool has_engine);

// If a factor is a plain load of aligned chunks: the offset of chunk kChunkSlot of a row.
std::optional<Index> ChunkOffset(Terms& terms, PlanBuilder& plan, const Factor& factor);

// If it is such a load, of whole rows that an index picks: the offset of a row.
std::optional<Index> GatheredRow(Terms& terms, PlanBuilder& plan, const Factor& factor);

// A factor as the copy engine sees it: matrices that start at multiples of `unit` elements.
struct StridedMatrices {
  BufferId buffer = 0;
  Extent row_stride;
  int64_t unit = 0;
  Index start;        // In units.
  Extent last_start;  // Or more.
};
std::optional<StridedMatrices> AsStrided(const Terms& terms, const Factor& factor);

// An extent's size for choosing tiles, with every symbol taken to be large.
int64_t Typical(const Extent& extent);

}  // namespace kiln::cuda
