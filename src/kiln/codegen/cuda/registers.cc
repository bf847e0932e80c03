#include "kiln/codegen/cuda/registers.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kiln/base/format.h"

namespace kiln::cuda {
namespace {

int LanesPerWord(DType dtype) { return 4 / SizeOf(dtype); }
uint32_t LaneMask(DType dtype) { return (1U << BitsOf(dtype)) - 1; }

// Hexadecimal, which no parser can round differently.
std::string FloatLiteral(double value, std::string_view suffix) {
  const std::string magnitude = Format("0x{:a}{}", std::abs(value), suffix);
  return std::signbit(value) ? Format("(-{})", magnitude) : magnitude;
}

std::string PackWord(DType dtype, std::span<const std::string> lanes) {
  if (lanes.size() == 1) return lanes[0];
  Expressions fields;
  for (size_t i = 0; i < lanes.size(); ++i) {
    const std::string bits =
        IsSigned(dtype) ? Format("({} & {:#x})", lanes[i], LaneMask(dtype)) : lanes[i];
    fields.push_back(i == 0 ? bits : Format("{} << {}", bits, i * BitsOf(dtype)));
  }
  return Format("({})", Join(fields, " | "));
}

}  // namespace

std::string Registers::Lane(int lane) const {
  if (!packed) return parts[lane];
  const std::string& word = parts[lane / LanesPerWord(type.dtype)];
  const int shift = lane % LanesPerWord(type.dtype) * BitsOf(type.dtype);
  return Wrap(type.dtype, shift == 0 ? word : Format("{} >> {}", word, shift));
}

Expressions Registers::Lanes() const {
  Expressions lanes;
  for (int lane = 0; lane < type.lanes; ++lane) lanes.push_back(Lane(lane));
  return lanes;
}

Expressions Registers::Words() const {
  if (packed) return parts;
  Expressions words;
  if (IsSubword(type.dtype)) {
    const size_t count = std::min(LanesPerWord(type.dtype), type.lanes);
    for (size_t i = 0; i < parts.size(); i += count) {
      words.push_back(PackWord(type.dtype, std::span(parts).subspan(i, count)));
    }
    return words;
  }
  for (const std::string& lane : parts) {
    if (SizeOf(type.dtype) == 8) {
      const std::string bits =
          type.dtype == kF64 ? Format("(u64)__double_as_longlong({})", lane) : lane;
      words.push_back(Format("(u32){}", bits));
      words.push_back(Format("(u32)({} >> 32)", bits));
    } else {
      words.push_back(Format("{}({})", type.dtype == kF32 ? "__float_as_uint" : "(u32)", lane));
    }
  }
  return words;
}

Registers Registers::FromWords(ir::Type type, const Expressions& words) {
  if (IsSubword(type.dtype)) return {type, words, /*packed=*/true};
  Registers value{type};
  for (int i = 0; i < type.lanes; ++i) {
    std::string lane = SizeOf(type.dtype) == 8
                           ? Format("((u64){} << 32 | {})", words[2 * i + 1], words[2 * i])
                           : words[i];
    if (type.dtype == kF64) lane = Format("__longlong_as_double({})", lane);
    if (type.dtype == kF32) lane = Format("__uint_as_float({})", lane);
    if (type.dtype == kBool) lane = Format("(bool){}", lane);
    value.parts.push_back(std::move(lane));
  }
  return value;
}

std::string_view CType(DType dtype) {
  if (dtype == kBool) return "bool";
  if (dtype == kF32) return "float";
  if (dtype == kF64) return "double";
  return SizeOf(dtype) == 8 ? "u64" : "u32";
}

std::string_view Constraint(DType dtype) {
  if (dtype == kF32) return "f";
  if (dtype == kF64) return "d";
  return SizeOf(dtype) == 8 ? "l" : "r";
}

std::string Literal(DType dtype, uint64_t bits) {
  if (dtype == kBool) return bits != 0 ? "true" : "false";
  if (dtype == kF64) {
    const auto value = std::bit_cast<double>(bits);
    return std::isfinite(value) ? FloatLiteral(value, "")
                                : Format("__longlong_as_double({:#x}ull)", bits);
  }
  const auto low = static_cast<uint32_t>(bits);
  if (dtype == kF32) {
    const auto value = std::bit_cast<float>(low);
    return std::isfinite(value) ? FloatLiteral(value, "f") : Format("__uint_as_float({:#x})", low);
  }
  return SizeOf(dtype) == 8 ? Format("{}ull", bits) : Format("{}u", low);
}

std::string AsNumber(DType dtype, const std::string& lane) {
  if (!IsSigned(dtype)) return lane;
  return Format("({}){}", SizeOf(dtype) == 8 ? "i64" : "int", lane);
}

std::string Wrap(DType dtype, const std::string& expression) {
  if (!IsSubword(dtype)) return Format("({})({})", CType(dtype), expression);
  if (!IsSigned(dtype)) return Format("((u32)({}) & {:#x})", expression, LaneMask(dtype));
  return Format("(u32)({})({})", SizeOf(dtype) == 1 ? "signed char" : "short", expression);
}

}  // namespace kiln::cuda
