// The pure instructions. They run for inactive threads too, whose results nothing can read.

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstring>
#include <limits>
#include <map>
#include <type_traits>

#include "kiln/base/error.h"
#include "tests/simulator/machine/code.h"
#include "tests/simulator/machine/narrow.h"
#include "tests/simulator/machine/simulator.h"

namespace kiln::simulator {
namespace {

using enum ir::Opcode;

// Computes one lane for every thread. Operands that an instruction lacks repeat its last.
using Loop = void (*)(void* result, const void* a, const void* b, const void* c);

// What stands for a result that CUDA C++ leaves undefined.
constexpr uint64_t kUndefined = 0xa5a5a5a5a5a5a5a5;

template <typename T, typename Function>
void Apply(void* __restrict result, const void* __restrict a, const void* __restrict b,
           const void* __restrict c) {
  const auto at = [](const void* operand, int i) { return static_cast<const T*>(operand)[i]; };
  const auto compute = [&](int i) {
    if constexpr (std::invocable<Function, T>) {
      return Function()(at(a, i));
    } else if constexpr (std::invocable<Function, T, T>) {
      return Function()(at(a, i), at(b, i));
    } else {
      return Function()(at(a, i), at(b, i), at(c, i));
    }
  };
  for (int i = 0; i < kWarpSize; ++i) static_cast<decltype(compute(0))*>(result)[i] = compute(i);
}

// The loop of a function that captures nothing.
template <typename T, typename Function>
Loop LoopOf(Function /*function*/) {
  return Apply<T, Function>;
}

// Calls `visit` with a zero of the dtype's C++ type. A predicate is a byte.
Loop WithNumber(DType dtype, auto visit) {
  if (dtype == kF32) return visit(float{});
  if (dtype == kF64) return visit(double{});
  return WithWord(SizeOf(dtype), [&]<typename T>(T word) {
    return IsSigned(dtype) ? visit(std::make_signed_t<T>{}) : visit(word);
  });
}

// CUDA's fmin and fmax: a NaN loses, and -0 is below +0.
template <typename T>
T Smaller(T a, T b) {
  return a < b || std::isnan(b) || (a == b && std::signbit(a)) ? a : b;
}
template <typename T>
T Larger(T a, T b) {
  return -Smaller(-a, -b);
}

template <std::floating_point T>
Loop NumberLoop(ir::Opcode opcode) {
  // clang-format off
  switch (opcode) {
    case kAdd: return LoopOf<T>([](T a, T b) { return a + b; });
    case kSub: return LoopOf<T>([](T a, T b) { return a - b; });
    case kMul: return LoopOf<T>([](T a, T b) { return a * b; });
    case kDiv: return LoopOf<T>([](T a, T b) { return a / b; });
    case kMin: return LoopOf<T>([](T a, T b) { return Smaller(a, b); });
    case kMax: return LoopOf<T>([](T a, T b) { return Larger(a, b); });
    case kMulAdd: return LoopOf<T>([](T a, T b, T c) { return std::fma(a, b, c); });
    case kNeg: return LoopOf<T>([](T a) { return -a; });
    case kAbs: return LoopOf<T>([](T a) { return std::abs(a); });
    case kSqrt: return LoopOf<T>([](T a) { return std::sqrt(a); });
    case kFloor: return LoopOf<T>([](T a) { return std::floor(a); });
    case kCeil: return LoopOf<T>([](T a) { return std::ceil(a); });
    case kTrunc: return LoopOf<T>([](T a) { return std::trunc(a); });
    case kRound: return LoopOf<T>([](T a) { return std::rint(a); });
    default: return nullptr;
  }
  // clang-format on
}

template <std::integral T>
bool CanDivide(T a, T b) {
  return b != 0 && !(std::is_signed_v<T> && b == T(-1) && a == std::numeric_limits<T>::min());
}

template <std::integral T>
Loop NumberLoop(ir::Opcode opcode) {
  using U = std::make_unsigned_t<T>;  // What ignores signs shares its loop.
  constexpr U kWidth = 8 * sizeof(T);
  // clang-format off
  switch (opcode) {
    case kDiv: return LoopOf<T>([](T a, T b) -> T { return CanDivide(a, b) ? a / b : 0; });
    case kRem: return LoopOf<T>([](T a, T b) -> T { return CanDivide(a, b) ? a % b : 0; });
    case kMin: return LoopOf<T>([](T a, T b) { return std::min(a, b); });
    case kMax: return LoopOf<T>([](T a, T b) { return std::max(a, b); });
    case kAbs: return LoopOf<T>([](T a) -> U { return a > 0 ? U(a) : -U(a); });
    case kShr: return LoopOf<T>([](T a, U b) -> T { return b < kWidth ? a >> b : T(kUndefined); });
    default: break;
  }
  if constexpr (std::is_signed_v<T>) return NumberLoop<U>(opcode);
  else switch (opcode) {
    case kAdd: return LoopOf<U>([](U a, U b) -> U { return a + b; });
    case kSub: return LoopOf<U>([](U a, U b) -> U { return a - b; });
    case kMul: return LoopOf<U>([](U a, U b) -> U { return 1U * a * b; });
    case kMulAdd: return LoopOf<U>([](U a, U b, U c) -> U { return 1U * a * b + c; });
    case kNeg: return LoopOf<U>([](U a) -> U { return -a; });
    case kAnd: return LoopOf<U>([](U a, U b) -> U { return a & b; });
    case kOr: return LoopOf<U>([](U a, U b) -> U { return a | b; });
    case kXor: return LoopOf<U>([](U a, U b) -> U { return a ^ b; });
    case kNot: return LoopOf<U>([](U a) -> U { return ~a; });
    case kShl: return LoopOf<U>([](U a, U b) -> U { return b < kWidth ? a << b : U(kUndefined); });
    case kPopcount: return LoopOf<U>([](U a) -> U { return std::popcount(a); });
    case kClz: return LoopOf<U>([](U a) -> U { return std::countl_zero(a); });
    case kCtz: return LoopOf<U>([](U a) -> U { return std::countr_zero(a); });
    default: return nullptr;
  }
  // clang-format on
}

Loop OperatorLoop(ir::Opcode opcode, DType dtype) {
  if (opcode == kNot && dtype == kBool) {
    return LoopOf<uint8_t>([](uint8_t a) -> uint8_t { return a ^ 1; });
  }
  return WithNumber(dtype, [=]<typename T>(T) {
    // clang-format off
    switch (opcode) {
      case kEq: return LoopOf<T>([](T a, T b) -> uint8_t { return a == b; });
      case kNe: return LoopOf<T>([](T a, T b) -> uint8_t { return a != b; });
      case kLt: return LoopOf<T>([](T a, T b) -> uint8_t { return a < b; });
      case kLe: return LoopOf<T>([](T a, T b) -> uint8_t { return a <= b; });
      default: return NumberLoop<T>(opcode);
    }
    // clang-format on
  });
}

template <typename T>
void Select(void* __restrict result, const void* __restrict condition, const void* __restrict then,
            const void* __restrict otherwise) {
  for (int i = 0; i < kWarpSize; ++i) {
    const T a = static_cast<const T*>(then)[i];
    const T b = static_cast<const T*>(otherwise)[i];
    static_cast<T*>(result)[i] = static_cast<const uint8_t*>(condition)[i] != 0 ? a : b;
  }
}

template <typename To, bool kSaturates, typename From>
To Truncate(From x) {
  using Limits = std::numeric_limits<To>;
  const From whole = std::trunc(x);
  const auto limit = static_cast<From>((Limits::max() >> 1) + 1) * 2;
  if (whole >= static_cast<From>(Limits::min()) && whole < limit) return static_cast<To>(whole);
  if (!kSaturates) return static_cast<To>(kUndefined);
  if (std::isnan(x)) return 0;
  return x < 0 ? Limits::min() : Limits::max();
}

Loop ConvertLoop(ir::Opcode opcode, DType from, DType to) {
  return WithNumber(from, [=]<typename From>(From) {
    return WithNumber(to, [=]<typename To>(To) {
      if constexpr (std::floating_point<From> && std::integral<To>) {
        if (opcode == kConvert) return LoopOf<From>([](From x) { return Truncate<To, true>(x); });
        return LoopOf<From>([](From x) { return Truncate<To, false>(x); });
      } else {
        return LoopOf<From>([](From x) { return static_cast<To>(x); });
      }
    });
  });
}

float Flushed(float x) {
  return std::abs(x) < std::numeric_limits<float>::min() ? std::copysign(0.0F, x) : x;
}

// The approximations of f64 see and give only the upper word, and flush subnormals.
double UpperWord(double x) {
  if (std::isnan(x)) return x;
  if (std::abs(x) < std::numeric_limits<double>::min()) return std::copysign(0.0, x);
  return std::bit_cast<double>(std::bit_cast<uint64_t>(x) >> 32 << 32);
}

template <DType kHalf>
uint32_t MulAddPairs(uint32_t a, uint32_t b, uint32_t c) {
  const std::span<const float> values = ValuesOf(kHalf);
  const auto half = [&](int shift) {
    const auto of = [&](uint32_t word) { return values[word >> shift & 0xffff]; };
    return Narrow(std::fma(of(a), of(b), of(c)), kHalf) << shift;
  };
  return half(0) | half(16);
}

uint32_t PermuteBytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const auto byte = static_cast<int8_t>((uint64_t{high} << 32 | low) >> 8 * (selector & 7));
    result |= static_cast<uint32_t>(((selector & 8) != 0 ? byte >> 7 : byte) & 0xff) << 8 * i;
  }
  return result;
}

// The C library stands in for CUDA's, and for the hardware's approximations.
template <typename T>
std::map<std::string, Loop> LibraryLoops() {
  return {
      {"atan", LoopOf<T>([](T x) { return std::atan(x); })},
      {"atan2", LoopOf<T>([](T y, T x) { return std::atan2(y, x); })},
      {"cos", LoopOf<T>([](T x) { return std::cos(x); })},
      {"erf", LoopOf<T>([](T x) { return std::erf(x); })},
      {"exp", LoopOf<T>([](T x) { return std::exp(x); })},
      {"expm1", LoopOf<T>([](T x) { return std::expm1(x); })},
      {"fmod", LoopOf<T>([](T x, T y) { return std::fmod(x, y); })},
      {"lgamma", LoopOf<T>([](T x) { return std::lgamma(x); })},
      {"log", LoopOf<T>([](T x) { return std::log(x); })},
      {"log1p", LoopOf<T>([](T x) { return std::log1p(x); })},
      {"pow", LoopOf<T>([](T x, T y) { return std::pow(x, y); })},
      {"rsqrt", LoopOf<T>([](T x) { return 1 / std::sqrt(x); })},
      {"sin", LoopOf<T>([](T x) { return std::sin(x); })},
      {"tanh", LoopOf<T>([](T x) { return std::tanh(x); })},
  };
}

Loop CallLoop(std::string_view name) {
  using F = float;
  using U = uint32_t;
  static const auto kLoops = [] {
    std::map<std::string, Loop> loops{
        {"ex2.approx.ftz.f32", LoopOf<F>([](F x) { return Flushed(std::exp2(x)); })},
        {"rcp.approx.f32", LoopOf<F>([](F x) { return 1 / x; })},
        {"rcp.approx.ftz.f32", LoopOf<F>([](F x) { return Flushed(1 / Flushed(x)); })},
        {"rsqrt.approx.ftz.f64",
         LoopOf<double>([](double x) { return UpperWord(1 / std::sqrt(UpperWord(x))); })},
        {"min.NaN.f32",
         LoopOf<F>([](F a, F b) { return std::isunordered(a, b) ? a + b : Smaller(a, b); })},
        {"max.NaN.f32",
         LoopOf<F>([](F a, F b) { return std::isunordered(a, b) ? a + b : Larger(a, b); })},
        {"fma.rn.f16x2", LoopOf<U>([](U a, U b, U c) { return MulAddPairs<kF16>(a, b, c); })},
        {"fma.rn.bf16x2", LoopOf<U>([](U a, U b, U c) { return MulAddPairs<kBF16>(a, b, c); })},
        {"prmt.b32", LoopOf<U>([](U a, U b, U c) { return PermuteBytes(a, b, c); })},
    };
    loops.merge(LibraryLoops<double>());
    for (const auto& [function, loop] : LibraryLoops<float>()) loops[function + "f"] = loop;
    return loops;
  }();
  if (constexpr std::string_view kCold = "cold_"; name.starts_with(kCold)) {
    name.remove_prefix(kCold.size());
  }
  const auto found = kLoops.find(std::string(name));
  if (found == kLoops.end()) throw Unsupported(Format("the function {}", name));
  return found->second;
}

Action ForEachLane(Loop loop, Register result, std::span<const Register> operands) {
  KILN_CHECK(loop != nullptr);
  std::vector<std::array<size_t, 4>> lanes;
  for (int lane = 0; lane < result.type.lanes; ++lane) {
    const auto operand = [&](size_t i) {
      return operands[std::min(i, operands.size() - 1)].Lane(lane).offset;
    };
    lanes.push_back({result.Lane(lane).offset, operand(0), operand(1), operand(2)});
  }
  return [loop, lanes](Warp& warp) {
    std::byte* base = warp.registers;
    for (const auto& [to, a, b, c] : lanes) loop(base + to, base + a, base + b, base + c);
  };
}

// A GPU gives some number, but NVRTC may assume that it never happens.
Action CheckingDivisor(Action divide, Register a, Register b) {
  return [=, divide = std::move(divide)](Warp& warp) {
    const DType dtype = a.type.dtype;
    const uint64_t lowest = ~uint64_t{0} << (BitsOf(dtype) - 1);
    for (int lane = 0; lane < a.type.lanes; ++lane) {
      const Words dividends = warp.Read(a.Lane(lane));
      const Words divisors = warp.Read(b.Lane(lane));
      ForEachThread(warp.active, [&](int i) {
        if (divisors[i] == 0) throw Offence{i, "divides by 0"};
        if (IsSigned(dtype) && dividends[i] == lowest && ~divisors[i] == 0) {
          throw Offence{i, "divides the lowest integer by -1"};
        }
      });
    }
    divide(warp);
  };
}

Action CopyLanes(Register result, std::vector<Register> sources) {
  return [result, sources = std::move(sources)](Warp& warp) {
    const size_t bytes = result.lane_bytes();
    for (size_t lane = 0; lane < sources.size(); ++lane) {
      std::memcpy(warp.At(result) + lane * bytes, warp.At(sources[lane]), bytes);
    }
  };
}

Action Bitcast(Register result, Register value) {
  return [=](Warp& warp) {
    if (result.type.lanes == value.type.lanes) {
      std::memcpy(warp.At(result), warp.At(value), value.bytes());
      return;
    }
    const int from_size = SizeOf(value.type.dtype);
    const int to_size = SizeOf(result.type.dtype);
    WithWord(std::min(from_size, to_size), [&]<typename T>(T) {
      const int from_parts = from_size / sizeof(T);
      const int to_parts = to_size / sizeof(T);
      for (int part = 0; part < to_parts * result.type.lanes; ++part) {
        const T* from = warp.At<T>(value.Lane(part / from_parts)) + part % from_parts;
        T* to = warp.At<T>(result.Lane(part / to_parts)) + part % to_parts;
        for (int i = 0; i < kWarpSize; ++i) to[i * to_parts] = from[i * from_parts];
      }
    });
  };
}

Action AnyLane(Register result, Register predicate) {
  return [=](Warp& warp) {
    Mask holds = 0;
    for (int lane = 0; lane < predicate.type.lanes; ++lane) {
      holds |= warp.Where(predicate.Lane(lane));
    }
    for (int i = 0; i < kWarpSize; ++i) warp.At<uint8_t>(result)[i] = holds >> i & 1;
  };
}

// Between f32 and a narrow float.
Action ConvertNarrow(Register result, Register value) {
  const bool widens = IsNarrow(value.type.dtype);
  const DType narrow = (widens ? value : result).type.dtype;
  return [=](Warp& warp) {
    const int count = result.type.lanes * kWarpSize;
    WithWord(SizeOf(narrow), [&]<typename T>(T) {
      if (widens) {
        const std::span<const float> values = ValuesOf(narrow);
        std::transform(warp.At<T>(value), warp.At<T>(value) + count, warp.At<float>(result),
                       [&](T bits) { return values[bits]; });
      } else {
        std::transform(warp.At<float>(value), warp.At<float>(value) + count, warp.At<T>(result),
                       [&](float x) { return Narrow(x, narrow); });
      }
    });
  };
}

}  // namespace

Action DecodeArithmetic(const ir::Instruction& pure, Register result,
                        std::span<const Register> operands) {
  const Register a = operands[0];
  const DType from = a.type.dtype;
  const DType to = result.type.dtype;
  const auto each_lane = [&](Loop loop) { return ForEachLane(loop, result, operands); };
  switch (pure.opcode) {
    case kSplat:
      return CopyLanes(result, std::vector(result.type.lanes, a));
    case kShuffle: {
      std::vector<Register> sources;
      sources.reserve(pure.lanes.size());
      for (const int lane : pure.lanes) {
        sources.push_back(operands[lane / a.type.lanes].Lane(lane % a.type.lanes));
      }
      return CopyLanes(result, std::move(sources));
    }
    case kAnyLane:
      return AnyLane(result, a);
    case kBitcast:
      return Bitcast(result, a);
    case kSelect:
      return each_lane(WithWord(SizeOf(to), []<typename T>(T) -> Loop { return Select<T>; }));
    case kConvert:
    case kConvertInRange:
      if (IsNarrow(from) || IsNarrow(to)) return ConvertNarrow(result, a);
      return each_lane(ConvertLoop(pure.opcode, from, to));
    case kCall:
      return each_lane(CallLoop(pure.text));
    default: {
      Action action = each_lane(OperatorLoop(pure.opcode, from));
      const bool divides = IsInteger(from) && (pure.opcode == kDiv || pure.opcode == kRem);
      return divides ? CheckingDivisor(std::move(action), a, operands[1]) : action;
    }
  }
}

}  // namespace kiln::simulator
