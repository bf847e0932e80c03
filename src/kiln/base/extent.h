#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace kiln {

using SymbolId = uint32_t;

// A polynomial in symbols that are bound at launch, in a normal form: equal polynomials compare
// equal. Arithmetic throws kInvalid on overflow, and past 256 terms or degree 16.
class Extent {
 public:
  struct Term {
    std::vector<SymbolId> symbols;  // Sorted and not empty; a power repeats its symbol.
    int64_t coefficient = 0;
    auto operator<=>(const Term&) const = default;
  };

  Extent(int64_t constant = 0) : constant_(constant) {}
  static Extent Symbol(SymbolId symbol);

  int64_t constant() const { return constant_; }  // The term of degree 0.
  const std::vector<Term>& terms() const { return terms_; }
  bool IsConstant() const { return terms_.empty(); }
  std::optional<int64_t> AsConstant() const;
  std::optional<SymbolId> AsSymbol() const;

  // True if no binding of the symbols, which are never negative, makes this negative.
  bool IsNonNegative() const;
  // The largest integer known to divide this under every binding; 0 for the extent 0.
  int64_t KnownFactor() const;

  Extent Substitute(const std::function<Extent(SymbolId)>& replacement) const;
  // Symbols without a name print as s0, s1 and so on.
  std::string ToString(std::span<const std::string> names = {}) const;

  friend Extent operator+(const Extent& a, const Extent& b);
  friend Extent operator*(const Extent& a, const Extent& b);
  friend Extent operator-(const Extent& a) { return a * -1; }
  friend Extent operator-(const Extent& a, const Extent& b) { return a + -b; }
  Extent& operator+=(const Extent& other) { return *this = *this + other; }
  Extent& operator*=(const Extent& other) { return *this = *this * other; }

  // Orders by spelling, for use as a key. It says nothing about size: see IsNonNegative.
  auto operator<=>(const Extent&) const = default;

  // The polynomial q with q * divisor == dividend, if there is one.
  friend std::optional<Extent> DivideExactly(const Extent& dividend, const Extent& divisor);

 private:
  static Extent Collect(std::vector<Term> terms);
  std::vector<Term> AllTerms() const;

  int64_t constant_ = 0;
  std::vector<Term> terms_;  // Highest degree first.
};

using Shape = std::vector<Extent>;

Extent ElementCount(std::span<const Extent> shape);
// Row-major strides, in elements.
Shape DenseStrides(std::span<const Extent> shape);
std::string ToString(std::span<const Extent> shape, std::span<const std::string> names = {});

}  // namespace kiln
