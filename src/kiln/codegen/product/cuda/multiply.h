#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "kiln/codegen/product/cuda/tile.h"

// Multiplies tiles. All three units keep their sums in the same registers, so what follows a
// product is written once.
namespace kiln::cuda {

enum class Unit : uint8_t {
  kScalar,     // Ordinary multiply-adds, on elements of 4 or 8 bytes.
  kWarp,       // mma.sync, on narrow elements or f64.
  kWarpGroup,  // wgmma, by four warps whose strips alternate. It is asynchronous: see
               // AwaitProducts.
};
std::string_view NameOf(Unit unit);

inline constexpr int kStripRows = 16;
inline constexpr int kFragmentColumns = 8;
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupRows = kGroupWarps * kStripRows;

// A warp's part of a result, in strips of 16 rows, each cut into fragments of 8 columns. Of each
// fragment, thread 4 g + t holds (g, 2 t), (g, 2 t + 1), (g + 8, 2 t) and (g + 8, 2 t + 1).
class Sums {
 public:
  // All 0. Only multiply-adds can take the threads in another order than that of their lanes.
  Sums(Value thread, DType dtype, int rows, int columns);

  // The thread's g and 2 t.
  Value own_row() const { return thread_ >> 2; }
  Value own_column() const { return (thread_ & 3) * 2; }

  DType dtype() const { return variables_[0].declaration().dtype(); }
  int strips() const { return std::ssize(variables_) / fragments_; }
  int fragments() const { return fragments_; }
  int columns() const { return fragments_ * kFragmentColumns; }
  const ir::Variable& at(int strip, int fragment) const {
    return variables_[strip * fragments_ + fragment];
  }
  std::span<const ir::Variable> variables() const { return variables_; }

  // The same variables, of the first strip alone.
  Sums FirstStrip() const {
    Sums first = *this;
    first.variables_.resize(fragments_);
    return first;
  }

  void Clear() const;
  void Change(const std::function<Value(Value)>& change) const;  // A fragment at a time.
  // Adds these sums to the others, and clears them.
  void MoveInto(const Sums& others) const;

 private:
  Value thread_;
  int fragments_;
  std::vector<ir::Variable> variables_;
};

// An order of a warp's threads in which each shares its rows with one neighbour and its columns
// with another. Shared memory serves such pairs of wide loads together.
Value PairedThread(ir::Builder& builder);

// The part of a tile that a warp multiplies, from `first` along its outer axis.
struct Slice {
  Tile tile;
  Value first;
};

// Adds the product to the sums, or replaces them by it.
void Multiply(Unit unit, const Sums& sums, const Slice& left, const Slice& right,
              bool replaces = false);
// The left operand is one strip in registers: four lanes for each fragment, as in Sums.
void Multiply(Unit unit, const Sums& sums, std::span<const Value> left, const Tile& right);
// The same for a long sum. Where registers allow, a tile is summed apart, so that the error grows
// slowly.
void AddWeighted(Unit unit, const Sums& sums, std::span<const Value> left, const Tile& right);
// One mma.sync, of four words by two.
void MultiplyFragment(const ir::Variable& sum, Value left, DType left_type, Value right,
                      DType right_type);

// Two fragments of a 16-bit tile that is one strip high, from `column` on: four lanes of each.
Value LoadFragments(const Tile& strip, int column);
void StoreFragments(const Tile& strip, int column, Value lanes);

// Waits until at most `pending` of a warp group's calls to Multiply are unfinished. Work on the
// variables stays on its side of the wait.
void AwaitProducts(ir::Builder& builder, int pending, std::span<const ir::Variable> variables = {});

}  // namespace kiln::cuda
