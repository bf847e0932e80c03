#include "kiln/base/extent.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "kiln/base/error.h"

namespace kiln {
namespace {

constexpr size_t kMaxTerms = 256;
constexpr size_t kMaxDegree = 16;

// INT64_MIN counts as overflow, so that every coefficient can be negated.
int64_t Narrow(__int128 value) {
  if (value > INT64_MAX || value <= INT64_MIN) Invalid("an extent overflows 64 bits");
  return static_cast<int64_t>(value);
}
int64_t Add(int64_t a, int64_t b) { return Narrow(static_cast<__int128>(a) + b); }
int64_t Multiply(int64_t a, int64_t b) { return Narrow(static_cast<__int128>(a) * b); }

// Graded lexicographic order, which long division needs.
bool Precedes(const Extent::Term& a, const Extent::Term& b) {
  if (a.symbols.size() != b.symbols.size()) return a.symbols.size() > b.symbols.size();
  return a.symbols < b.symbols;
}

}  // namespace

Extent Extent::Symbol(SymbolId symbol) { return Collect({{{symbol}, 1}}); }

Extent Extent::Collect(std::vector<Term> terms) {
  std::ranges::sort(terms, Precedes);
  Extent sum;
  for (Term& term : terms) {
    if (term.symbols.empty()) {
      sum.constant_ = Add(sum.constant_, term.coefficient);
    } else if (!sum.terms_.empty() && sum.terms_.back().symbols == term.symbols) {
      sum.terms_.back().coefficient = Add(sum.terms_.back().coefficient, term.coefficient);
    } else {
      sum.terms_.push_back(std::move(term));
    }
  }
  std::erase_if(sum.terms_, [](const Term& term) { return term.coefficient == 0; });
  if (sum.terms_.size() + (sum.constant_ != 0 ? 1 : 0) > kMaxTerms) {
    Invalid("an extent has more than {} terms", kMaxTerms);
  }
  if (!sum.terms_.empty() && sum.terms_.front().symbols.size() > kMaxDegree) {
    Invalid("an extent has a degree above {}", kMaxDegree);
  }
  return sum;
}

std::vector<Extent::Term> Extent::AllTerms() const {
  std::vector<Term> all = terms_;
  if (constant_ != 0) all.push_back({{}, constant_});
  return all;
}

std::optional<int64_t> Extent::AsConstant() const {
  return IsConstant() ? std::optional(constant_) : std::nullopt;
}

std::optional<SymbolId> Extent::AsSymbol() const {
  const bool bare = constant_ == 0 && terms_.size() == 1 && terms_[0].coefficient == 1 &&
                    terms_[0].symbols.size() == 1;
  return bare ? std::optional(terms_[0].symbols[0]) : std::nullopt;
}

bool Extent::IsNonNegative() const {
  return constant_ >= 0 &&
         std::ranges::all_of(terms_, [](const Term& term) { return term.coefficient > 0; });
}

int64_t Extent::KnownFactor() const {
  int64_t factor = std::gcd(constant_, int64_t{0});
  for (const Term& term : terms_) factor = std::gcd(factor, term.coefficient);
  return factor;
}

Extent Extent::Substitute(const std::function<Extent(SymbolId)>& replacement) const {
  Extent sum = constant_;
  for (const Term& term : terms_) {
    Extent product = term.coefficient;
    for (const SymbolId symbol : term.symbols) product *= replacement(symbol);
    sum += product;
  }
  return sum;
}

std::string Extent::ToString(std::span<const std::string> names) const {
  std::string text;
  for (const auto& [symbols, coefficient] : AllTerms()) {
    if (coefficient < 0) text += text.empty() ? "-" : " - ";
    if (coefficient > 0 && !text.empty()) text += " + ";
    std::string product;
    if (std::abs(coefficient) != 1 || symbols.empty())
      product = Format("{}", std::abs(coefficient));
    for (const SymbolId symbol : symbols) {
      if (!product.empty()) product += '*';
      product += symbol < names.size() ? names[symbol] : Format("s{}", symbol);
    }
    text += product;
  }
  return text.empty() ? "0" : text;
}

Extent operator+(const Extent& a, const Extent& b) {
  if ((a.IsConstant() || b.IsConstant()) && a.terms_.size() + b.terms_.size() < kMaxTerms) {
    Extent sum = a.IsConstant() ? b : a;
    sum.constant_ = Add(a.constant_, b.constant_);
    return sum;
  }
  std::vector<Extent::Term> terms = a.AllTerms();
  std::ranges::move(b.AllTerms(), std::back_inserter(terms));
  return Extent::Collect(std::move(terms));
}

Extent operator*(const Extent& a, const Extent& b) {
  if (a.IsConstant() || b.IsConstant()) {
    const int64_t factor = (a.IsConstant() ? a : b).constant_;
    if (factor == 0) return 0;
    Extent product = a.IsConstant() ? b : a;
    product.constant_ = Multiply(product.constant_, factor);
    for (Extent::Term& term : product.terms_) term.coefficient = Multiply(term.coefficient, factor);
    return product;
  }
  std::vector<Extent::Term> terms;
  const std::vector<Extent::Term> right_terms = b.AllTerms();
  for (const Extent::Term& left : a.AllTerms()) {
    for (const Extent::Term& right : right_terms) {
      Extent::Term& product = terms.emplace_back();
      std::ranges::merge(left.symbols, right.symbols, std::back_inserter(product.symbols));
      product.coefficient = Multiply(left.coefficient, right.coefficient);
    }
  }
  return Extent::Collect(std::move(terms));
}

std::optional<Extent> DivideExactly(const Extent& dividend, const Extent& divisor) {
  if (divisor == 0) return std::nullopt;
  if (divisor.IsConstant()) {
    if (dividend.KnownFactor() % divisor.constant_ != 0) return std::nullopt;
    Extent quotient = dividend;
    quotient.constant_ /= divisor.constant_;
    for (Extent::Term& term : quotient.terms_) term.coefficient /= divisor.constant_;
    return quotient;
  }
  const Extent::Term lead = divisor.AllTerms().front();
  Extent quotient;
  Extent rest = dividend;
  try {
    while (rest != 0) {
      const Extent::Term top = rest.AllTerms().front();
      if (top.coefficient % lead.coefficient != 0 ||
          !std::ranges::includes(top.symbols, lead.symbols)) {
        return std::nullopt;
      }
      Extent::Term ratio{{}, top.coefficient / lead.coefficient};
      std::ranges::set_difference(top.symbols, lead.symbols, std::back_inserter(ratio.symbols));
      const Extent step = Extent::Collect({ratio});
      quotient += step;
      rest = rest - step * divisor;
    }
  } catch (const Error&) {
    return std::nullopt;  // A quotient past the limits is not an extent.
  }
  return quotient;
}

Extent ElementCount(std::span<const Extent> shape) {
  if (std::ranges::find(shape, Extent(0)) != shape.end()) return 0;
  return std::accumulate(shape.begin(), shape.end(), Extent(1), std::multiplies());
}

Shape DenseStrides(std::span<const Extent> shape) {
  Shape strides(shape.size(), 1);
  if (ElementCount(shape) == 0) return strides;
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  }
  return strides;
}

std::string ToString(std::span<const Extent> shape, std::span<const std::string> names) {
  std::string text;
  for (const Extent& extent : shape) text += (text.empty() ? "" : ", ") + extent.ToString(names);
  return "[" + text + "]";
}

}  // namespace kiln
