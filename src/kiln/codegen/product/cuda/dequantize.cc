#include "kiln/codegen/product/cuda/dequantize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "kiln/base/format.h"

namespace kiln::cuda {
namespace {

using Pair = std::array<TermId, 2>;

// Both 16-bit floats hold every integer up to this.
constexpr int64_t kLargestExact = 256;

// Some bits of a loaded word, read as an integer, plus a constant.
struct Field {
  Value word;
  int shift = 0;
  int bits = 0;
  bool is_signed = false;
  int64_t plus = 0;

  int64_t lowest() const { return plus - (is_signed ? int64_t{1} << (bits - 1) : 0); }
  int64_t highest() const { return lowest() + (int64_t{1} << bits) - 1; }
  bool FitsIn(DType dtype) const {
    if (!IsInteger(dtype)) return bits <= 8 && std::max(-lowest(), highest()) <= kLargestExact;
    if (IsUnsigned(dtype) && lowest() < 0) return false;
    const int64_t limit = int64_t{1} << std::min(BitsOf(dtype) - (IsSigned(dtype) ? 1 : 0), 62);
    return -limit <= lowest() && highest() < limit;
  }
};

// Two integers as 16-bit floats.
struct Levels {
  Value word;
  int64_t lowest = 0;
  int64_t highest = 0;
};

class Dequantizer {
 public:
  Dequantizer(Scope& scope, const Run::Loaded& loaded, DType dtype)
      : scope_(scope), b_(scope.builder()), terms_(scope.terms()), loaded_(loaded), dtype_(dtype) {}

  Value Rounded(Pair pair) {
    if (const std::optional<Levels> levels = LevelsOf(pair)) return levels->word;
    if (!AreBoth(pair, Op::kMul)) return {};
    for (const int side : {0, 1}) {
      const Value scales = Narrowed(OperandsOf(pair, 1 - side));
      const std::optional<Levels> levels = scales ? LevelsOf(OperandsOf(pair, side)) : std::nullopt;
      if (levels) return Fma(levels->word, scales, Twice(-0.0));
    }
    return {};
  }

 private:
  bool AreBoth(Pair pair, Op op) const {
    return std::ranges::all_of(pair, [&](TermId term) {
      return terms_[term].kind == TermKind::kApply && terms_[term].op == op;
    });
  }

  Pair OperandsOf(Pair pair, int i) const {
    return {terms_[pair[0]].operands[i], terms_[pair[1]].operands[i]};
  }

  Value Twice(double number) const {
    const Value narrow = b_.Constant(dtype_, number);
    return b_.Bits({kU32}, b_.Definition(narrow).immediate * 0x10001);
  }

  Value Fma(Value a, Value b, Value c) const {
    return ir::Call(Format("fma.rn.{}x2", NameOf(dtype_)), std::array{a, b, c});
  }

  Value Narrowed(Pair pair) {
    std::array<Value, 2> halves;
    for (const int i : {0, 1}) {
      const TermId narrow = Unwidened(terms_, pair[i]);
      if (terms_[narrow].dtype != dtype_) return {};
      halves[i] = scope_(narrow);
    }
    return Bitcast(ir::Concat(halves), kU32);
  }

  std::optional<int64_t> WholeNumber(TermId term) {
    if (IsInteger(terms_[term].dtype)) return AsInteger(scope_(term));
    const std::optional<Number> number = terms_.AsConstant(term);
    const double value = number ? ToDouble(*number) : 0.5;
    const bool is_whole = value == std::trunc(value) && std::abs(value) <= kLargestExact;
    return is_whole ? std::optional<int64_t>(value) : std::nullopt;
  }

  std::optional<Field> FieldOf(TermId id) {
    const Term& term = terms_[id];
    std::optional<Field> field;
    if (const auto found = loaded_.find(id); found != loaded_.end()) {
      field = {found->second.word, found->second.shift, BitsOf(term.dtype), IsSigned(term.dtype)};
    } else if (term.kind == TermKind::kCast) {
      field = FieldOf(term.operands[0]);
    } else if (term.kind == TermKind::kApply && term.operands.size() == 2) {
      field = FieldOf(term, term.operands[0], term.operands[1]);
      if (!field && (term.op == Op::kAdd || term.op == Op::kBitAnd)) {
        field = FieldOf(term, term.operands[1], term.operands[0]);
      }
    }
    return field && field->FitsIn(term.dtype) ? field : std::nullopt;
  }

  std::optional<Field> FieldOf(const Term& term, TermId operand, TermId constant) {
    const std::optional<int64_t> number = WholeNumber(constant);
    if (!number || *number < -kLargestExact || *number > kLargestExact) return std::nullopt;
    std::optional<Field> field = FieldOf(operand);
    if (!field) return std::nullopt;
    const auto mask = static_cast<uint64_t>(*number);
    if (term.op == Op::kAdd || term.op == Op::kSub) {
      field->plus += term.op == Op::kAdd ? *number : -*number;
    } else if (term.op == Op::kShr && field->plus == 0 && *number >= 0 && *number < field->bits) {
      field->shift += *number;
      field->bits -= *number;
    } else if (term.op == Op::kBitAnd && field->plus == 0 && *number > 0 &&
               std::has_single_bit(mask + 1) && std::popcount(mask) <= field->bits) {
      field->bits = std::popcount(mask);
      field->is_signed = false;
    } else {
      return std::nullopt;
    }
    return field;
  }

  // 128 + x, for x of up to 7 bits, is x in the low bits of a bf16; in f16 it is 1024 + x.
  Levels Place(const Field& low, const Field& high) const {
    const int base = dtype_ == kBF16 ? 128 : 1024;
    const auto bytes = [](const Field& field) { return field.word >> (field.shift % 8); };
    const Value selector = b_.Bits({kU32}, low.shift / 8 | (4 + high.shift / 8) << 8);
    Value both = ir::Call("prmt.b32", std::array{bytes(low), bytes(high), selector});
    const auto with_base = [&](uint32_t mask) {
      const std::array operands{both, b_.Bits({kU32}, mask * 0x10001), Twice(base)};
      const ir::Variable word = b_.Var(b_.Bits({kU32}, 0));
      b_.Assembly("lop3.b32 %0, %1, %2, %3, 0xea;", {&word, 1}, operands);  // (a & b) | c.
      return word.Get();
    };
    const auto add = [&](Value word, int64_t number) {
      return number == 0 ? word : Fma(word, Twice(1), Twice(static_cast<double>(number)));
    };
    const uint32_t top = 1U << (low.bits - 1);
    Value word;
    if (low.bits == 8 && dtype_ == kBF16) {
      // The top bit makes the base 256 instead, so a difference reads the byte as signed.
      if (!low.is_signed) both = both ^ (top * 0x10001);
      word = add(Fma(with_base(top), Twice(-1), with_base(top - 1)), low.lowest() + top);
    } else {
      if (low.is_signed) both = both ^ (top * 0x10001);
      word = with_base(2 * top - 1);
      word = std::abs(low.lowest() - base) <= 2 * base ? add(word, low.lowest() - base)
                                                       : add(add(word, -base), low.lowest());
    }
    return {word, low.lowest(), low.highest()};
  }

  std::optional<Levels> LevelsOf(Pair pair) {
    const std::optional<Field> low = FieldOf(pair[0]);
    const std::optional<Field> high = FieldOf(pair[1]);
    if (low && high && low->bits == high->bits && low->is_signed == high->is_signed &&
        low->plus == high->plus && std::abs(low->plus) <= kLargestExact / 2) {
      return Place(*low, *high);
    }
    // Levels less their zero points.
    if (!AreBoth(pair, Op::kSub)) return std::nullopt;
    const std::optional<Levels> levels = LevelsOf(OperandsOf(pair, 0));
    const std::optional<Levels> zeros = levels ? LevelsOf(OperandsOf(pair, 1)) : std::nullopt;
    if (!zeros) return std::nullopt;
    const Levels difference{Fma(zeros->word, Twice(-1), levels->word),
                            levels->lowest - zeros->highest, levels->highest - zeros->lowest};
    const bool is_exact = std::max(-difference.lowest, difference.highest) <= kLargestExact;
    return is_exact ? std::optional(difference) : std::nullopt;
  }

  Scope& scope_;
  KernelBuilder& b_;
  const Terms& terms_;
  const Run::Loaded& loaded_;
  DType dtype_;
};

}  // namespace

Value Dequantize(Scope& scope, const Run::Loaded& loaded, DType dtype, std::array<TermId, 2> pair) {
  return Dequantizer(scope, loaded, dtype).Rounded(pair);
}

}  // namespace kiln::cuda
