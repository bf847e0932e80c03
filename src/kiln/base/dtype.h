#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace kiln {

enum class DType : uint8_t {
  kF64,
  kF32,
  kF16,
  kBF16,
  kF8E4M3FN,
  kF8E5M2,
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kU16,
  kU32,
  kU64,
  kC64,
  kC128,
  kBool,  // A predicate inside a kernel. No graph's tensor has it: a mask is kU8.
};
using enum DType;

inline constexpr int kTensorDTypeCount = 16;

enum class DTypeClass : uint8_t { kFloat, kSigned, kUnsigned, kComplex, kPredicate };

struct DTypeInfo {
  std::string_view name;
  int bytes;
  DTypeClass kind;
};

inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"f64", 8, DTypeClass::kFloat},
    {"f32", 4, DTypeClass::kFloat},
    {"f16", 2, DTypeClass::kFloat},
    {"bf16", 2, DTypeClass::kFloat},
    {"f8e4m3fn", 1, DTypeClass::kFloat},
    {"f8e5m2", 1, DTypeClass::kFloat},
    {"i8", 1, DTypeClass::kSigned},
    {"i16", 2, DTypeClass::kSigned},
    {"i32", 4, DTypeClass::kSigned},
    {"i64", 8, DTypeClass::kSigned},
    {"u8", 1, DTypeClass::kUnsigned},
    {"u16", 2, DTypeClass::kUnsigned},
    {"u32", 4, DTypeClass::kUnsigned},
    {"u64", 8, DTypeClass::kUnsigned},
    {"c64", 8, DTypeClass::kComplex},
    {"c128", 16, DTypeClass::kComplex},
    {"bool", 1, DTypeClass::kPredicate},
});

constexpr const DTypeInfo& InfoOf(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }
constexpr std::string_view NameOf(DType dtype) { return InfoOf(dtype).name; }
constexpr int SizeOf(DType dtype) { return InfoOf(dtype).bytes; }
constexpr int BitsOf(DType dtype) { return 8 * SizeOf(dtype); }
constexpr bool IsFloat(DType dtype) { return InfoOf(dtype).kind == DTypeClass::kFloat; }
constexpr bool IsSigned(DType dtype) { return InfoOf(dtype).kind == DTypeClass::kSigned; }
constexpr bool IsUnsigned(DType dtype) { return InfoOf(dtype).kind == DTypeClass::kUnsigned; }
constexpr bool IsInteger(DType dtype) { return IsSigned(dtype) || IsUnsigned(dtype); }
constexpr bool IsComplex(DType dtype) { return InfoOf(dtype).kind == DTypeClass::kComplex; }
constexpr bool IsNarrow(DType dtype) { return IsFloat(dtype) && SizeOf(dtype) < 4; }

// The dtype in which arithmetic on `dtype` is done.
constexpr DType ComputeType(DType dtype) { return IsNarrow(dtype) ? kF32 : dtype; }

// The dtype of a complex number's parts; any other dtype is its own.
constexpr DType ComponentType(DType dtype) {
  if (!IsComplex(dtype)) return dtype;
  return dtype == kC64 ? kF32 : kF64;
}

constexpr std::optional<DType> ParseDType(std::string_view name) {
  for (int i = 0; i < kTensorDTypeCount; ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace kiln
