#include "tests/simulator/machine/tensor_cores.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "kiln/codegen/ir/rules.h"
#include "tests/simulator/machine/narrow.h"
#include "tests/simulator/machine/operand.h"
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
  if (name == "e4m3") return kF8E4M3FN;
  if (name == "e5m2") return kF8E5M2;
  if (name[0] == 's') name[0] = 'i';
  const std::optional<DType> dtype = ParseDType(name);
  if (!dtype) throw Unsupported("products of " + name);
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

// Adds to a fragment of sums, which is 8 columns of one or two strips.
void Accumulate(Warp& warp, std::span<const Register> addends, std::span<const Register> sums,
                DType dtype, const Matrix& left, const Matrix& right, int depth) {
  for (size_t r = 0; r < sums.size(); ++r) {
    Words words = addends.empty() ? Words{} : warp.Read(addends[r]);
    for (int thread = 0; thread < kWarpSize; ++thread) {
      const auto& row = left[r / 2 * 8 + thread / kRowThreads];
      const auto& column = right[size_t{2} * (thread % kRowThreads) + r % 2];
      double sum = NumberOf(words[thread], dtype);
      // Only a product of two f64 is inexact.
      for (int k = 0; k < depth; ++k) {
        sum = dtype == kF64 ? std::fma(row[k], column[k], sum) : row[k] * column[k] + sum;
      }
      words[thread] = BitsOfSum(sum, dtype);
    }
    warp.Write(sums[r], words);
  }
}

// An operand of wgmma that lies in shared memory.
struct SharedOperand {
  int depth() const { return 32 / SizeOf(dtype); }

  // Reads `count` of A's rows or B's columns. With no `matrix` it only checks the accesses.
  void Read(const Warp& warp, int first, int count, Matrix* matrix) const {
    if (descriptor >> 62 != 1) throw Unsupported("wgmma without the swizzle of 128 bytes");
    const auto field = [&](int bit) {
      return static_cast<int64_t>(descriptor >> bit & 0x3fff) * 16;
    };
    const int size = SizeOf(dtype);
    const int chunk = kWidestGpuAccess / size;
    const std::span<const float> values = IsNarrow(dtype) ? ValuesOf(dtype) : std::span<float>();
    for (int i = 0; i < count; i += is_transposed ? chunk : 1) {
      for (int k = 0; k < depth(); k += is_transposed ? 1 : chunk) {
        const int64_t row = is_transposed ? k : first + i;
        const int64_t byte = int64_t{is_transposed ? first + i : k} * size;
        const int64_t address = field(0) + row / 8 * field(32) + row % 8 * kSwizzledRowBytes +
                                byte / kSwizzledRowBytes * field(16) + byte % kSwizzledRowBytes;
        const int64_t offset =
            Swizzled(address) - static_cast<int64_t>(warp.memories->AddressOf(memory));
        // For speed, a chunk's first byte stands for it in the search for races.
        const std::byte* bytes =
            warp.memories->Read(warp, {0, memory, offset, 1, kWidestGpuAccess});
        for (int j = 0; matrix && j < chunk; ++j, bytes += size) {
          uint16_t bits = 0;
          std::memcpy(&bits, bytes, size);
          (is_transposed ? (*matrix)[i + j][k] : (*matrix)[i][k + j]) =
              IsNarrow(dtype) ? values[bits] : NumberOf(bits, dtype);
        }
      }
    }
  }

  int memory;
  DType dtype;
  uint64_t descriptor;
  bool is_transposed;
};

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
    Accumulate(warp, all.last(sums), all.first(sums), sum_type, left, right, depth);
  };
}

// The name is wgmma.mma_async.sync.aligned.SHAPE.D.A.B. The operands are the sums, A's descriptor
// or its four words, B's descriptor, whether to add, and for floats two signs and the transposes.
Action StartGroupProduct(const ir::Kernel& kernel, std::span<const std::string> name,
                         std::vector<Register> registers) {
  const int columns = std::stoi(name[4].substr(std::string_view("m64n").size()));
  const DType sum_type = DTypeOf(name[5]);
  const DType left_type = DTypeOf(name[6]);
  const DType right_type = DTypeOf(name[7]);
  const int memory = std::ranges::find(kernel.memories, ir::Space::kShared, &ir::Memory::space) -
                     kernel.memories.begin();
  return [=, registers = std::move(registers)](Warp& warp) {
    warp.RequireAllThreads();
    warp.product_steps.push_back(warp.next_step - 1);
    const std::span<const Register> sums = std::span(registers).first(columns / 2);
    const std::span<const Register> rest = std::span(registers).subspan(sums.size());
    const auto word = [&](size_t i) { return i < rest.size() ? warp.Read(rest[i])[0] : 0; };
    const bool is_left_shared = rest[0].type.dtype == kU64;
    const size_t b = is_left_shared ? 1 : 4;
    const SharedOperand left{memory, left_type, word(0), word(b + 4) != 0};
    const SharedOperand right{memory, right_type, word(b), word(b + (is_left_shared ? 5 : 4)) != 0};
    const int first_row = warp.first_thread / kWarpSize % kGroupWarps * kMostRows;
    Matrix rows{};
    if (is_left_shared) {
      left.Read(warp, first_row, kMostRows, nullptr);
    } else {
      Unpack(warp, rest.first(b), 2, left_type, rows);
    }
    right.Read(warp, 0, columns, nullptr);
    warp.product_groups.back().emplace_back([=, adds = word(b + 1) != 0](Warp& waiting) mutable {
      if (is_left_shared) left.Read(waiting, first_row, kMostRows, &rows);
      Matrix some_columns;
      for (int column = 0; column < columns; column += kColumns) {
        right.Read(waiting, column, kColumns, &some_columns);
        const std::span<const Register> fragment = sums.subspan(column / 2, 4);
        Accumulate(waiting, fragment.first(adds ? 4 : 0), fragment, sum_type, rows, some_columns,
                   right.depth());
      }
    });
  };
}

void CommitGroupProducts(Warp& warp) {
  warp.RequireAllThreads();
  warp.product_groups.emplace_back();
}

Action AwaitGroupProducts(size_t pending_groups) {
  return [=](Warp& warp) {
    warp.RequireAllThreads();
    warp.Finish(warp.product_groups, pending_groups);
  };
}

}  // namespace kiln::simulator
