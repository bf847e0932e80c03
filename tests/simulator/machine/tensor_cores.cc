#include "tests/simulator/machine/tensor_cores.h"

#include <cmath>
#include <utility>

#include "kiln/codegen/ir/rules.h"
#include "tests/simulator/machine/narrow.h"
#include "tests/simulator/machine/simulator.h"

namespace kiln::simulator {
namespace {

constexpr int kMostRows = 16;
constexpr int kMostDepth = 32;
constexpr int kColumns = 8;
constexpr int kRowThreads = 4;  // Neighbours that share a row of A or C, or a column of B.

// A's rows, or B's columns.
using Matrix = std::array<std::array<double, kMostDepth>, kMostRows>;

DType DTypeOf(std::string name) {
  if (name[0] == 's') name[0] = 'i';
  const std::optional<DType> dtype = ParseDType(name);
  if (!dtype) throw Unsupported("mma.sync on " + name);
  return *dtype;
}

double NumberOf(uint64_t bits, DType dtype) {
  if (dtype == kF64) return std::bit_cast<double>(bits);
  if (dtype == kF32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (dtype == kI32) return static_cast<int32_t>(bits);
  return dtype == kI8 ? static_cast<int8_t>(bits) : static_cast<uint8_t>(bits);
}

uint64_t BitsOfSum(double sum, DType dtype) {
  return IsFloat(dtype) ? ir::ConstantBits(dtype, sum) : static_cast<int64_t>(sum);
}

// The registers go down `strips` strips of 8 rows, and then along the depth. Gives that depth.
int Unpack(const Warp& warp, std::span<const Register> registers, int strips, DType dtype,
           Matrix& matrix) {
  const int per_register = std::max(4 / SizeOf(dtype), 1);
  const std::span<const float> values = IsNarrow(dtype) ? ValuesOf(dtype) : std::span<float>();
  const int count = static_cast<int>(registers.size());
  for (int r = 0; r < count; ++r) {
    const Words words = warp.Read(registers[r]);
    for (int thread = 0; thread < kWarpSize; ++thread) {
      double* to = &matrix[r % strips * 8 + thread / kRowThreads]
                          [(r / strips * kRowThreads + thread % kRowThreads) * per_register];
      for (int i = 0; i < per_register; ++i) {
        const uint64_t bits = words[thread] >> i * BitsOf(dtype) & ir::AllOnes(dtype);
        to[i] = IsNarrow(dtype) ? values[bits] : NumberOf(bits, dtype);
      }
    }
  }
  return count / strips * kRowThreads * per_register;
}

}  // namespace

// The name is mma.sync.aligned.SHAPE.row.col.D.A.B.C. A sum is rounded once, at its end.
Action MultiplyFragments(std::span<const std::string> name, std::vector<Register> registers) {
  if (name.size() != 10 || name[6] == "f16") throw Unsupported("this form of mma.sync");
  const int strips = name[3].starts_with("m16") ? 2 : 1;
  const DType sum_type = DTypeOf(name[6]);
  const DType left_type = DTypeOf(name[7]);
  const DType right_type = DTypeOf(name[8]);
  const size_t sums = strips * 8 * kColumns / kWarpSize;
  const size_t rights = (registers.size() - 2 * sums) / (strips + 1);
  return [=, registers = std::move(registers)](Warp& warp) {
    warp.RequireAllThreads();
    const std::span<const Register> all = registers;
    Matrix left;
    Matrix right;
    Unpack(warp, all.subspan(sums, strips * rights), strips, left_type, left);
    const int depth = Unpack(warp, all.last(rights + sums).first(rights), 1, right_type, right);
    for (size_t r = 0; r < sums; ++r) {
      Words words = warp.Read(all.last(sums)[r]);
      for (int thread = 0; thread < kWarpSize; ++thread) {
        const auto& row = left[r / 2 * 8 + thread / kRowThreads];
        const auto& column = right[size_t{2} * (thread % kRowThreads) + r % 2];
        double sum = NumberOf(words[thread], sum_type);
        // Only a product of two f64 is inexact.
        for (int k = 0; k < depth; ++k) {
          sum = sum_type == kF64 ? std::fma(row[k], column[k], sum) : row[k] * column[k] + sum;
        }
        words[thread] = BitsOfSum(sum, sum_type);
      }
      warp.Write(all[r], words);
    }
  };
}

}  // namespace kiln::simulator
