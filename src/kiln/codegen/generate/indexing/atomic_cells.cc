#include "kiln/codegen/generate/indexing/atomic_cells.h"

#include <array>

#include "kiln/base/format.h"
#include "kiln/codegen/generate/indexing/ordered_keys.h"
#include "kiln/codegen/ir/real.h"

namespace kiln {
namespace {

using ir::MemoryId;
using ir::Value;

// A sum's peak is the highest of its terms' grades. A finite term's is 1 + its biased exponent, but
// that of -0, which changes no sum, is 0.
constexpr int kPlusInfinity = 1 << 12;
constexpr int kMinusInfinity = kPlusInfinity + 1;
constexpr int kNotANumber = kPlusInfinity + 2;

// Cells in global memory have at least this many spare bits: enough for most data to have a common
// peak, and more than half the bits of any count.
constexpr int kCommonSpread = 40;

Value GradeOf(Value term) {
  const Value exponent = Convert(ir::ToBits(ir::Abs(term)) >> ir::FractionBits(term), kI32);
  const Value finite = Select(Eq(term, 0.0) & ir::HasSignBit(term), 0, exponent + 1);
  const Value infinite = kPlusInfinity + Convert(term < 0.0, kI32);
  return Select(ir::IsFinite(term), finite, Select(ir::IsNan(term), kNotANumber, infinite));
}

// Every term is below 2 to this power.
Value CeilingOf(Value peak, DType dtype) { return peak - (dtype == kF32 ? 127 : 1023); }

// x * 2^exponent, in two steps, since the factor itself may be out of range.
Value Scaled(Value x, Value exponent) {
  const auto power = [&](Value part) {
    const Value biased = Convert(part + ir::ExponentBias(x), ir::ToBits(x).dtype());
    return ir::FromBits(biased << ir::FractionBits(x));
  };
  return x * power(exponent >> 1) * power(exponent - (exponent >> 1));
}

KernelBuilder& BuilderOf(Value value) { return static_cast<KernelBuilder&>(value.builder()); }

}  // namespace

AtomicCells::AtomicCells(const Scatter& scatter, const Extent& most_updates, bool in_shared_memory)
    : scatter_(scatter), in_shared_memory_(in_shared_memory) {
  const bool is_wide = SizeOf(scatter.dtype) == 8 && scatter.kind != ScatterKind::kAssign;
  word_type_ = (scatter.SumsFloats() ? !in_shared_memory : is_wide) ? kU64 : kU32;
  if (!scatter.SumsFloats()) return;
  PlanBuilder& plan = scatter.plan;
  const Extent log_count = plan.CeilLog2(most_updates);
  limb_bits_ = BitsOf(word_type_) - 2 - log_count;
  // Rounding n terms must lose less than sqrt(n) of the largest one's last place.
  const Extent spare_bits = in_shared_memory ? 2 + plan.CeilDiv(log_count, 2) : kCommonSpread;
  words_ += plan.CeilDiv(Precision() + spare_bits, limb_bits_);
}

Tuple AtomicCells::ExponentBounds(Value term) {
  return {GradeOf(term), Select(Eq(term, 0.0), 0, kNotANumber - GradeOf(term))};
}

Value AtomicCells::CommonPeak(const Tuple& bounds) const {
  const Value peak = bounds[0];
  const Value spread = peak - (kNotANumber - bounds[1]);
  const Value room = BuilderOf(peak).Int((words_ - 1) * limb_bits_ - Precision(), kI32);
  return Select((peak < kPlusInfinity) & (spread <= room), peak, 0);
}

Value AtomicCells::FirstWord(const Cell& cell) const {
  ir::Builder& b = cell.at.builder();
  if (!cell.common_peak) return b.Load(cell.memory, cell.at);
  return b.Load(cell.memory, cell.at, 1, {.mask = Eq(cell.common_peak, 0)}) |
         Convert(cell.common_peak, word_type_);
}

void AtomicCells::Atomically(const char* verb, MemoryId memory, Value at, Value value) const {
  ir::Builder& b = at.builder();
  b.Assembly(Format("red.{}.{}.{} [%0], %1;", in_shared_memory_ ? "shared" : "global", verb,
                    NameOf(word_type_)),
             {}, std::array{b.Address(memory, at), Convert(value, word_type_)});
}

// A word only rises, so even a stale look at it may show that there is nothing to do.
void AtomicCells::Raise(MemoryId memory, Value at, Value value) const {
  ir::Builder& b = at.builder();
  b.If(b.Load(memory, at) < Convert(value, word_type_),
       [&] { Atomically("max", memory, at, value); });
}

void AtomicCells::AddFixedPoint(const Cell& cell, Value shift, Value term) const {
  KernelBuilder& b = BuilderOf(term);
  const Value peak = Convert(FirstWord(cell), kI32);
  const Value bits = b.Int(limb_bits_, kI32);
  // Among infinities, the first limb counts those of +inf, which one of -inf turns into NaN.
  const Value scaled =
      Select(peak < kPlusInfinity, Scaled(term, bits - CeilingOf(peak, term.dtype())),
             Convert(Eq(term, ir::kInfinity), term.dtype()));
  const ir::Variable rest = b.Var(scaled);
  b.For(1, b.Int(words_, cell.at.dtype()), 1, [&](Value word) {
    const Value at = cell.at + shift + word * cell.step;
    const Value limb = Unary(ir::Opcode::kRound, rest.Get());
    b.If(Ne(limb, 0.0),
         [&] { Atomically("add", cell.memory, at, ConvertInRange(limb, LimbType())); });
    rest.Set(Scaled(rest.Get() - limb, bits));
  });
}

Value AtomicCells::FloatSum(Value peak, const std::function<Value(Value)>& limb) const {
  KernelBuilder& b = BuilderOf(peak);
  const Value bits = b.Int(limb_bits_, kI32);
  const Value words = b.Int(words_, kI32);
  const ir::Variable fraction = b.Var(Zero(b, kF64));
  b.For(1, words, 1, [&](Value step) {
    const Value digits = Convert(Convert(limb(words - step), LimbType()), kF64);
    fraction.Set(Scaled(fraction.Get() + digits, -bits));
  });
  const Value finite = Scaled(fraction.Get(), CeilingOf(peak, scatter_.dtype));
  const Value is_nan = Eq(peak, kNotANumber) | (Eq(peak, kMinusInfinity) & Ne(fraction.Get(), 0.0));
  const Value infinite =
      Select(Eq(peak, kPlusInfinity), ir::Like(finite, ir::kInfinity), -ir::kInfinity);
  return Select(peak < kPlusInfinity, finite, Select(is_nan, ir::kNan, infinite));
}

void AtomicCells::Update(const Cell& cell, Value shift, int round, Value position,
                         Value update) const {
  const MemoryId memory = cell.memory;
  const Value at = cell.at;
  const ScatterKind kind = scatter_.kind;
  if (kind == ScatterKind::kAssign) {
    Atomically("max", memory, at, position + 1);
  } else if (kind != ScatterKind::kAdd) {
    const OrderedKeys keys(scatter_.dtype, /*descending=*/kind == ScatterKind::kMin);
    const Value key = keys.Encode(update);
    Raise(memory, at, Select(Ne(update, update), ~Zero(at.builder(), key.dtype()), key));
  } else if (!IsFloat(scatter_.dtype)) {
    Atomically("add", memory, at + shift, update);
  } else if (round == 0) {
    Raise(memory, at, GradeOf(update));
  } else {
    AddFixedPoint(cell, shift, update);
  }
}

Value AtomicCells::Total(const Cell& cell, const Extent& copies, const Extent& stride, Value base,
                         const std::function<Value(Value)>& update_at) const {
  const Value at = cell.at;
  KernelBuilder& b = BuilderOf(at);
  const ScatterKind kind = scatter_.kind;
  const auto sum_of_copies = [&](Value word) {
    const ir::Variable sum = b.Var(Zero(b, word_type_));
    const auto add = [&](Value copy) {
      const Value offset =
          at + Convert(word, at.dtype()) * cell.step + copy * b.Int(stride, at.dtype());
      sum.Set(sum.Get() + b.Load(cell.memory, offset));
    };
    b.For(0, b.Int(copies, at.dtype()), 1, add, /*unroll=*/8);
    return sum.Get();
  };
  if (kind == ScatterKind::kAdd && !IsFloat(scatter_.dtype)) {
    return base + Convert(sum_of_copies(Zero(b, kI32)), scatter_.dtype);
  }
  const Value first = FirstWord(cell);
  const ir::Variable total = b.Var(base);
  b.If(Ne(first, 0), [&] {
    if (kind == ScatterKind::kAssign) {
      total.Set(update_at(Convert(first - 1, kI32)));
    } else if (kind == ScatterKind::kAdd) {
      const Value sum = FloatSum(Convert(first, kI32), sum_of_copies);
      // Under a common peak, a cell that took no update gets here too, and its base may be -0.
      const Value added = Convert(Convert(base, kF64) + sum, scatter_.dtype);
      total.Set(cell.common_peak ? Select(Eq(sum, 0.0) & Ne(cell.common_peak, 0), base, added)
                                 : added);
    } else {
      const OrderedKeys keys(scatter_.dtype, /*descending=*/kind == ScatterKind::kMin);
      total.Set(scatter_.Combine(base, keys.Decode(first)));
    }
  });
  return total.Get();
}

}  // namespace kiln
