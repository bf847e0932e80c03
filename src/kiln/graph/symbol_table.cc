#include "kiln/graph/symbol_table.h"

#include <algorithm>
#include <numeric>

#include "kiln/base/error.h"
#include "kiln/graph/size_limits.h"

namespace kiln {
namespace {

constexpr size_t kLongestLabel = 80;

bool IsLetter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_'; }
bool IsLetterOrDigit(char c) { return IsLetter(c) || (c >= '0' && c <= '9'); }

int64_t FloorDivide(int64_t a, int64_t positive) { return (a / positive) - (a % positive < 0); }

// Replaces each coefficient, and the constant, by its floor quotient.
Extent DivideCoefficients(const Extent& extent, int64_t divisor) {
  Extent sum = FloorDivide(extent.constant(), divisor);
  for (const auto& [symbols, coefficient] : extent.terms()) {
    Extent product = FloorDivide(coefficient, divisor);
    for (const SymbolId symbol : symbols) product *= Extent::Symbol(symbol);
    sum += product;
  }
  return sum;
}

}  // namespace

void CheckName(std::string_view name, std::string_view what) {
  if (name.empty() || !IsLetter(name[0]) || !std::ranges::all_of(name, IsLetterOrDigit)) {
    Invalid("the {} {} does not match [A-Za-z_][A-Za-z0-9_]*", what, Quote(name));
  }
}

SymbolTable::SymbolTable(std::span<const std::string> names, const Definitions& definitions,
                         Hints hints)
    : hints_(std::move(hints)) {
  for (SymbolId symbol = 0; symbol < names.size(); ++symbol) {
    if (const auto definition = definitions.find(symbol); definition != definitions.end()) {
      Append(definition->second);
    } else if (Declare(names[symbol]).AsSymbol() != symbol) {
      Invalid("the symbol {} is listed twice", Quote(names[symbol]));
    }
  }
}

Extent SymbolTable::Declare(const std::string& name) {
  CheckName(name, "symbol");
  const auto [entry, is_new] = ids_.try_emplace(name, names_.size());
  if (is_new) {
    names_.push_back(name);
    sizes_.push_back(1);
  }
  return Extent::Symbol(entry->second);
}

Extent SymbolTable::Find(const std::string& name) const {
  const auto entry = ids_.find(name);
  if (entry != ids_.end()) return Extent::Symbol(entry->second);
  CheckName(name, "symbol");
  Invalid("the symbol {} appears in no input's shape, so nothing binds it", Quote(name));
}

Extent SymbolTable::Scalar(int64_t slot) { return Intern(ScalarExtent{slot}); }

void SymbolTable::Hint(const Extent& symbol, int64_t size) {
  constexpr int64_t kLargestHint = int64_t{1} << 48;
  const std::optional<SymbolId> id = symbol.AsSymbol();
  if (!id || HasDefined(symbol)) {
    Invalid("a hint is for a symbol that an input binds, not for {}", symbol.ToString(names_));
  }
  if (size < 1 || size > kLargestHint) {
    Invalid("the hint for {} is {}, but must be from 1 to 2^48", Quote(names_[*id]), size);
  }
  hints_[*id] = size;
}

Extent SymbolTable::Divide(const Extent& dividend, const Extent& divisor) {
  if (divisor.AsConstant().value_or(1) < 1) {
    Invalid("an extent is divided by {}, but a divisor must be positive", divisor.constant());
  }
  if (std::optional<Extent> exact = DivideExactly(dividend, divisor)) return *std::move(exact);
  // floor(-a / b) = -ceil(a / b), so both spellings of a rounded-up quotient are one extent.
  const auto is_negative = [](const Extent::Term& term) { return term.coefficient < 0; };
  if (!dividend.IsConstant() && std::ranges::all_of(dividend.terms(), is_negative) &&
      (divisor.IsConstant() || dividend.constant() <= 0)) {
    const Extent raised = divisor - 1 - dividend;
    return -(divisor.IsConstant() ? Divide(raised, divisor) : Intern(Quotient{raised, divisor}));
  }
  if (!divisor.IsConstant()) return Intern(Quotient{dividend, divisor});

  // Whole multiples move out. What stays is never negative, and in its lowest terms.
  const int64_t by = divisor.constant();
  Extent whole = DivideCoefficients(dividend, by);
  const Extent rest = dividend - (whole * by);
  if (rest.IsConstant()) return whole;
  const int64_t common = std::gcd((rest - rest.constant()).KnownFactor(), by);
  return whole + Intern(Quotient{DivideCoefficients(rest, common), by / common});
}

bool SymbolTable::HasDefined(const Extent& extent) const {
  bool found = false;
  ForEachSymbol(extent, [&](SymbolId symbol) { found |= definitions_.contains(symbol); });
  return found;
}

Extent SymbolTable::Intern(const Definition& definition) {
  const auto entry = defined_.find(definition);
  return Extent::Symbol(entry != defined_.end() ? entry->second : Append(definition));
}

SymbolId SymbolTable::Append(const Definition& definition) {
  const SymbolId id = names_.size();
  size_t size = 1;
  std::string label;
  if (const auto* scalar = std::get_if<ScalarExtent>(&definition)) {
    if (scalar->slot < 0 || scalar->slot >= kMaxScalars) {
      Invalid("a scalar's slot is from 0 to {}, not {}", kMaxScalars - 1, scalar->slot);
    }
    label = Format("scalars[{}]", scalar->slot);
  } else {
    const auto show = [&](const Extent& extent) {
      ForEachSymbol(extent, [&](SymbolId symbol) {
        if (symbol >= id) Invalid("the quotient that is symbol {} uses a later symbol", id);
        size += sizes_[symbol];
      });
      if (size > kMaxQuotientSymbols) {
        Invalid("a quotient is spelled with more than {} symbols", kMaxQuotientSymbols);
      }
      const bool is_bare = extent.IsConstant() || extent.AsSymbol();
      return is_bare ? extent.ToString(names_) : '(' + extent.ToString(names_) + ')';
    };
    const auto& [dividend, divisor] = std::get<Quotient>(definition);
    label = Format("({} // {})", show(dividend), show(divisor));
    if (label.size() > kLongestLabel) label = Format("(quotient {})", id);
  }
  names_.push_back(std::move(label));
  sizes_.push_back(size);
  definitions_.emplace(id, definition);
  defined_.emplace(definition, id);
  return id;
}

}  // namespace kiln
