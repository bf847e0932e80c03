#include "kiln/codegen/cuda/arithmetic.h"

#include <algorithm>

#include "kiln/base/error.h"

namespace kiln::cuda {
namespace {

using enum ir::Opcode;

std::string_view InfixOperator(ir::Opcode opcode) {
  // clang-format off
  switch (opcode) {
    case kAdd: return "+";
    case kSub: return "-";
    case kMul: return "*";
    case kDiv: return "/";
    case kRem: return "%";
    case kAnd: return "&";
    case kOr: return "|";
    case kXor: return "^";
    case kShl: return "<<";
    case kShr: return ">>";
    case kEq: return "==";
    case kNe: return "!=";
    case kLt: return "<";
    case kLe: return "<=";
    default: Bug("not an operator");
  }
  // clang-format on
}

std::string Infix(ir::Opcode opcode, const std::string& a, const std::string& b) {
  return Format("{} {} {}", a, InfixOperator(opcode), b);
}

std::string FloatLane(ir::Opcode opcode, DType dtype, const Expressions& operands) {
  const auto call = [&](std::string_view function) {
    return Format("{}{}({})", function, dtype == kF32 ? "f" : "", Join(operands));
  };
  // clang-format off
  switch (opcode) {
    case kMin: return call("fmin");
    case kMax: return call("fmax");
    case kMulAdd: return call("fma");
    case kNeg: return "-" + operands[0];
    case kAbs: return call("fabs");
    case kSqrt: return call("sqrt");
    case kFloor: return call("floor");
    case kCeil: return call("ceil");
    case kTrunc: return call("trunc");
    case kRound: return call("rint");
    default: return Infix(opcode, operands[0], operands[1]);
  }
  // clang-format on
}

std::string CountBits(ir::Opcode opcode, DType dtype, const std::string& a) {
  const std::string_view suffix = SizeOf(dtype) == 8 ? "ll" : "";
  const int padding = std::max(32 - BitsOf(dtype), 0);
  const std::string bits = padding == 0 ? a : Format("{} & {}u", a, ~0U >> padding);
  if (opcode == kPopcount) return Format("__popc{}({})", suffix, bits);
  if (opcode == kClz) return Format("__clz{}({}) - {}", suffix, bits, padding);
  const uint32_t stop = padding == 0 ? 0 : 1U << BitsOf(dtype);
  return Format("__clz{0}(__brev{0}({1} | {2}u))", suffix, a, stop);
}

std::string IntegerLane(ir::Opcode opcode, DType dtype, const Expressions& operands) {
  const std::string& a = operands.front();
  const std::string& b = operands.back();
  const auto wrap = [&](const std::string& x) { return IsSubword(dtype) ? Wrap(dtype, x) : x; };
  const auto on_numbers = [&](ir::Opcode op) {
    return Infix(op, AsNumber(dtype, a), AsNumber(dtype, b));
  };
  // clang-format off
  switch (opcode) {
    case kAdd: case kSub: case kMul: case kShl: return wrap(Infix(opcode, a, b));
    case kDiv: case kRem: case kShr: case kLt: case kLe: return on_numbers(opcode);
    case kMin: return Format("{} ? {} : {}", on_numbers(kLt), a, b);
    case kMax: return Format("{} ? {} : {}", on_numbers(kLt), b, a);
    case kNeg: return wrap("-" + a);
    case kAbs: return wrap(Format("{0} < 0 ? -{1} : {1}", AsNumber(dtype, a), a));
    case kNot: return dtype == kBool ? "!" + a : wrap("~" + a);
    case kPopcount: case kClz: case kCtz: return CountBits(opcode, dtype, a);
    default: return Infix(opcode, a, b);
  }
  // clang-format on
}

std::string ConvertLane(ir::Opcode opcode, DType from, DType to, const std::string& a) {
  if (IsFloat(to)) return Format("({}){}", CType(to), AsNumber(from, a));
  if (IsInteger(from)) return Wrap(to, AsNumber(from, a));
  if (opcode == kConvert) return Format("__float2{}_rz({})", IsSigned(to) ? "int" : "uint", a);
  return AsNumber(to, a);
}

// Of the same size, and at least 32 bits.
std::string BitcastLane(DType from, DType to, const std::string& a) {
  if (IsFloat(from))
    return Format("{}({})", from == kF32 ? "__float_as_uint" : "__double_as_longlong", a);
  if (IsFloat(to))
    return Format("{}({})", to == kF32 ? "__uint_as_float" : "__longlong_as_double", a);
  return a;
}

class Arithmetic {
 public:
  Arithmetic(Writer& writer, const Target& target, const ir::Instruction& instruction,
             std::span<const Registers> values)
      : writer_(writer),
        target_(target),
        instruction_(instruction),
        type_(instruction.type),
        values_(values) {}

  Registers Emit() {
    const ir::Opcode opcode = instruction_.opcode;
    const Registers& a = Operand(0);
    const DType from = a.type.dtype;
    if (opcode == kSplat) return {type_, Expressions(type_.lanes, a.Lane(0))};
    if (opcode == kShuffle) return Shuffle();
    if (opcode == kAnyLane) return writer_.Declare({type_, {Join(a.parts, " | ")}});
    if (opcode == kSelect && a.type.lanes == 1 && (Operand(1).packed || Operand(2).packed)) {
      return SelectWords();
    }
    if (opcode == kBitcast && (IsSubword(from) || a.type.lanes != type_.lanes)) {
      return writer_.Declare(Registers::FromWords(type_, a.Words()));
    }
    if (opcode == kConvert && IsNarrow(from)) return Widen(a);
    if (opcode == kConvert && IsNarrow(type_.dtype)) return Narrow(a);
    if (opcode == kCall && instruction_.text.find('.') != std::string::npos) return CallPtx();

    Registers result{type_};
    for (int lane = 0; lane < type_.lanes; ++lane) result.parts.push_back(LaneResult(lane));
    return writer_.Declare(std::move(result));
  }

 private:
  const Registers& Operand(size_t i) const { return values_[instruction_.operands[i]]; }

  Expressions LaneOperands(int lane) const {
    Expressions operands;
    for (const ir::Id id : instruction_.operands) {
      operands.push_back(values_[id].Lane(values_[id].type.lanes == 1 ? 0 : lane));
    }
    return operands;
  }

  std::string LaneResult(int lane) const {
    const ir::Opcode opcode = instruction_.opcode;
    const Expressions operands = LaneOperands(lane);
    const DType from = Operand(0).type.dtype;
    switch (opcode) {
      case kSelect:
        return Format("{} ? {} : {}", operands[0], operands[1], operands[2]);
      case kConvert:
      case kConvertInRange:
        return ConvertLane(opcode, from, type_.dtype, operands[0]);
      case kBitcast:
        return BitcastLane(from, type_.dtype, operands[0]);
      case kCall:
        return Format("{}({})", instruction_.text, Join(operands));
      default:
        return IsFloat(from) ? FloatLane(opcode, from, operands)
                             : IntegerLane(opcode, from, operands);
    }
  }

  Registers CallPtx() {
    std::string ptx = instruction_.text + " %0";
    for (size_t i = 1; i <= instruction_.operands.size(); ++i) ptx += Format(", %{}", i);
    Registers result{type_};
    for (int lane = 0; lane < type_.lanes; ++lane) {
      Expressions inputs = LaneOperands(lane);
      for (std::string& input : inputs) input = PtxOperand("", type_.dtype, input);
      result.parts.push_back(writer_.Compute(type_.dtype, ptx + ";", inputs));
    }
    return result;
  }

  Registers SelectWords() {
    Expressions words = Operand(1).Words();
    const Expressions others = Operand(2).Words();
    for (size_t i = 0; i < words.size(); ++i) {
      words[i] = Format("{} ? {} : {}", Operand(0).Lane(0), words[i], others[i]);
    }
    return writer_.Declare(Registers::FromWords(type_, words));
  }

  // Only renames registers. Lanes stay packed if they move as whole words.
  Registers Shuffle() const {
    const int width = Operand(0).type.lanes;
    const std::vector<int>& picks = instruction_.lanes;
    const int per_word = IsSubword(type_.dtype) ? 4 / SizeOf(type_.dtype) : 1;
    Registers result{.type = type_, .packed = width >= per_word && type_.lanes >= per_word};
    for (int i = 0; i < type_.lanes && result.packed; ++i) {
      const int first = picks[i - i % per_word];
      result.packed = Operand(picks[i] / width).packed && first % per_word == 0 &&
                      picks[i] == first + i % per_word;
    }
    for (int i = 0; i < type_.lanes; i += result.packed ? per_word : 1) {
      const Registers& source = Operand(picks[i] / width);
      const int lane = picks[i] % width;
      result.parts.push_back(result.packed ? source.parts[lane / per_word] : source.Lane(lane));
    }
    return result;
  }

  // PTX that sees the low or the high 16 bits of `word` as the register `h`.
  std::string ComputeOnHalf(DType dtype, std::string_view ptx, const std::string& word, bool high) {
    return writer_.Compute(
        dtype, Format("{{.reg .b16 h, o; mov.b32 {{{}}}, %1; {}}}", high ? "o, h" : "h, o", ptx),
        {PtxOperand("", kU32, word)});
  }

  Registers Widen(Registers a) {
    Registers result{type_};
    if (a.type.dtype == kF8E4M3FN) {
      const Expressions words = a.Words();
      a = {.type = {kF16, type_.lanes}, .packed = true};
      for (int lane = 0; lane < type_.lanes; lane += 2) {
        a.parts.push_back(
            ComputeOnHalf(kU32, "cvt.rn.f16x2.e4m3x2 %0, h;", words[lane / 4], lane % 4 != 0));
      }
    }
    for (int lane = 0; lane < type_.lanes; ++lane) {
      const std::string& word = a.parts[a.packed ? lane / 2 : lane];
      const bool high = a.packed && lane % 2 != 0;
      result.parts.push_back(
          a.type.dtype == kF16
              ? ComputeOnHalf(kF32, "cvt.f32.f16 %0, h;", word, high)
              : Format("__uint_as_float({} {})", word, high ? "& 0xffff0000" : "<< 16"));
    }
    return a.type.dtype == kF16 ? result : writer_.Declare(std::move(result));
  }

  std::string NarrowPair(const std::string& low, const std::string& high) {
    const auto convert = [&](std::string_view ptx) {
      return writer_.Compute(kU32, ptx, {PtxOperand("", kF32, high), PtxOperand("", kF32, low)});
    };
    if (type_.dtype == kBF16) return convert("cvt.rn.bf16x2.f32 %0, %1, %2;");
    if (type_.dtype == kF16 && target_.level >= 80) return convert("cvt.rn.f16x2.f32 %0, %1, %2;");
    if (type_.dtype == kF16) {
      return convert(
          "{.reg .b16 l, h; cvt.rn.f16.f32 h, %1; cvt.rn.f16.f32 l, %2; mov.b32 %0, {l, h};}");
    }
    std::string pair =
        convert(Format("{{.reg .b16 t; cvt.rn.satfinite.{}x2.f32 t, %1, %2; cvt.u32.u16 %0, t;}}",
                       type_.dtype == kF8E5M2 ? "e5m2" : "e4m3"));
    if (type_.dtype == kF8E4M3FN) return pair;
    // The hardware saturates infinities too. Their code is the next one up.
    return Format("({0} + (fabsf({1}) == {3}) + ((fabsf({2}) == {3}) << 8))", pair, low, high,
                  Literal(kF32, 0x7f800000));
  }

  Registers Narrow(const Registers& a) {
    Expressions pairs;
    for (int lane = 0; lane < type_.lanes; lane += 2) {
      pairs.push_back(NarrowPair(a.Lane(lane), type_.lanes > 1 ? a.Lane(lane + 1) : "0.f"));
    }
    if (SizeOf(type_.dtype) == 2) return Registers::FromWords(type_, pairs);
    const Registers halves{{kU16, static_cast<int>(pairs.size())}, pairs};
    return writer_.Declare(Registers::FromWords(type_, halves.Words()));
  }

  Writer& writer_;
  const Target& target_;
  const ir::Instruction& instruction_;
  ir::Type type_;
  std::span<const Registers> values_;
};

}  // namespace

Registers EmitArithmetic(Writer& writer, const Target& target, const ir::Instruction& instruction,
                         std::span<const Registers> values) {
  return Arithmetic(writer, target, instruction, values).Emit();
}

}  // namespace kiln::cuda
