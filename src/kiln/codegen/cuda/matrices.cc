#include "kiln/codegen/cuda/matrices.h"

#include <string_view>

#include "kiln/base/format.h"

namespace kiln::cuda {
namespace {

constexpr int kDepthBytes = 32;  // Of each row, in one instruction.
constexpr int kRowBytes = 128;   // Of a panel.
constexpr int kDescriptorUnit = 16;

std::string_view PtxName(DType dtype) {
  if (dtype == kF8E4M3FN) return "e4m3";
  if (dtype == kF8E5M2) return "e5m2";
  return dtype == kI8 ? "s8" : NameOf(dtype);
}

std::string_view PtxSum(DType element) { return IsFloat(element) ? "f32" : "s32"; }

// {%first, %first + 1, ...}
std::string RegisterList(int first, int count) {
  std::string list = "{";
  for (int i = 0; i < count; ++i) list += Format("{}%{}", i == 0 ? "" : ",", first + i);
  return list + "}";
}

std::string MultiplyFragments(const ir::Matrices& matrices) {
  const DType left = matrices.left.dtype;
  if (left != kF64) {
    return Format(
        "mma.sync.aligned.m16n8k{0}.row.col.{1}.{2}.{3}.{1} "
        "{{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};",
        matrices.depth, PtxSum(left), PtxName(left), PtxName(matrices.right.dtype));
  }
  return matrices.rows == 16
             ? "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
               "{%0,%1,%2,%3};"
             : "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%4}, {%6}, {%0,%1}; "
               "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%2,%3}, {%5}, {%6}, {%2,%3};";
}

// Sets a descriptor, `depth` terms further on than that whose low word is operand number `low`.
std::string SetDescriptor(std::string_view name, int low, const ir::Matrices::Side& tile,
                          int depth) {
  // Groups of 8 rows lie 1024 bytes apart, and the swizzle is that of 128 bytes.
  constexpr uint32_t kHighWord = 1U << 30 | 8 * kRowBytes / kDescriptorUnit;
  const int along = depth * SizeOf(tile.dtype);
  const int bytes = tile.is_transposed ? depth * kRowBytes
                                       : along / kRowBytes * tile.panel_bytes + along % kRowBytes;
  return Format("add.u32 low, %{}, {}; mov.b64 {}, {{low, {}}};\n", low, bytes / kDescriptorUnit,
                name, kHighWord);
}

std::string MultiplyTiles(const ir::Instruction& instruction) {
  const ir::Matrices& matrices = instruction.matrices;
  const ir::Matrices::Side& left = matrices.left;
  const ir::Matrices::Side& right = matrices.right;
  const bool is_left_shared = left.panel_bytes > 0;
  const int sums = 4 * static_cast<int>(instruction.immediate);
  const int strips = is_left_shared ? instruction.operands.size() - instruction.immediate - 1 : 1;
  const int step = kDepthBytes / SizeOf(right.dtype);
  const std::string name =
      Format("wgmma.mma_async.sync.aligned.m64n{}k{}.{}.{}.{}", 2 * sums / strips, step,
             PtxSum(right.dtype), PtxName(left.dtype), PtxName(right.dtype));
  // The operands' signs, and whether they are transposed.
  std::string options = IsFloat(right.dtype) ? ", 1, 1" : "";
  if (SizeOf(right.dtype) == 2) {
    options += Format("{}, {:d}", is_left_shared ? Format(", {:d}", left.is_transposed) : "",
                      right.is_transposed);
  }
  std::string text =
      "{.reg .b32 low; .reg .b64 a, b; .reg .pred adds;\nwgmma.fence.sync.aligned;\n";
  for (int depth = 0; depth < matrices.depth; depth += step) {
    text += SetDescriptor("b", sums, right, depth);
    for (int strip = 0; strip < strips; ++strip) {
      if (is_left_shared) text += SetDescriptor("a", sums + 1 + strip, left, depth);
      text += Format("setp.ne.b32 adds, {:d}, 0; {} {}, {}, b, adds{};\n",
                     depth > 0 || !matrices.replaces, name,
                     RegisterList(strip * sums / strips, sums / strips),
                     is_left_shared ? "a" : RegisterList(sums + 1 + depth / step * 4, 4), options);
    }
  }
  return text + "wgmma.commit_group.sync.aligned;}";
}

}  // namespace

std::string PtxOf(const ir::Instruction& instruction) {
  const ir::Matrices& matrices = instruction.matrices;
  switch (instruction.opcode) {
    case ir::Opcode::kLoadMatrices:
      return Format("ldmatrix.sync.aligned.m8n8.x4{}.shared.b16 {}, [%4];",
                    matrices.left.is_transposed ? ".trans" : "", RegisterList(0, 4));
    case ir::Opcode::kStoreMatrices:
      return Format("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {};", RegisterList(1, 4));
    case ir::Opcode::kMultiplyFragments:
      return MultiplyFragments(matrices);
    case ir::Opcode::kMultiplyTiles:
      return MultiplyTiles(instruction);
    case ir::Opcode::kAwaitTiles:
      return Format("wgmma.wait_group.sync.aligned {};", matrices.pending);
    default:
      return instruction.text;
  }
}

}  // namespace kiln::cuda
