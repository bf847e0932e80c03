#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "kiln/codegen/event/complex.h"
#include "kiln/codegen/event/expression.h"

// Vectors (one column) and matrices are array nodes. A small operation is unrolled and its result
// packed; reading a packed element gives back the scalar, so small arrays never reach memory.
namespace kiln::event {

// An operation with more complex multiplications or elements than this becomes a loop.
inline constexpr int64_t kUnrollLimit = 128;
inline constexpr uint32_t kLargestUnrolledSolve = 8;

Expr Pack(uint32_t rows, uint32_t cols, std::span<const Complex> elements);
Complex InputElement(ExprGraph& graph, DType dtype, uint64_t slot, uint32_t row = 0,
                     uint32_t col = 0);
Complex Element(Expr array, uint32_t row, uint32_t col = 0);
std::vector<Complex> Elements(Expr array, Zeros zeros = Zeros::kUnsigned);

Expr ArraySum(Expr a, Expr b);
Expr Product(Expr a, Expr b, Zeros zeros = Zeros::kUnsigned);
Expr ConjugateTranspose(Expr a);
Expr Transpose(Expr vector);

// Gaussian elimination, in which each event picks its own pivots.
class Factorization {
 public:
  using ElementOf = std::function<Complex(uint32_t row, uint32_t col)>;

  // In loops.
  explicit Factorization(Expr matrix);
  // Unrolled, and column by column: each is asked for and finished before the next, so that few
  // values are in use at a time.
  Factorization(uint32_t size, const ElementOf& element, Zeros zeros);

  Expr singular() const { return singular_; }
  Expr Solve(Expr rhs) const;
  // Solves with the matrix's conjugate transpose.
  Expr SolveAdjoint(Expr rhs) const;

 private:
  struct Swap {
    uint32_t row;
    Expr condition;
  };

  Complex& At(uint32_t row, uint32_t col) { return elements_[row * size_ + col]; }
  const Complex& At(uint32_t row, uint32_t col) const { return elements_[row * size_ + col]; }
  Expr ChoosePivot(uint32_t step);
  void FinishColumn(uint32_t step);
  // Puts a column through the swaps and eliminations of the first `steps` steps.
  void Eliminate(uint32_t steps, Complex* column, size_t stride) const;
  void ApplySwap(uint32_t step, Complex* column, size_t stride) const;
  Complex InversePivot(uint32_t step) const;

  uint32_t size_;
  Zeros zeros_ = Zeros::kUnsigned;
  Expr singular_;
  Expr looped_;                           // The kFactor node, for a large matrix.
  std::vector<Complex> elements_;         // U, and below it each step's multipliers.
  std::vector<Expr> norms_;               // Each pivot's squared magnitude.
  std::vector<std::vector<Swap>> swaps_;  // By step. At most one condition holds.
};

}  // namespace kiln::event
