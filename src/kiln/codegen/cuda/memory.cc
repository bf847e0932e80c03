#include "kiln/codegen/cuda/memory.h"

#include <algorithm>

#include "kiln/base/error.h"
#include "kiln/base/rounding.h"
#include "kiln/codegen/cuda/resources.h"

namespace kiln::cuda {
namespace {

using enum ir::Opcode;
using ir::Space;

constexpr int kWidestAccess = 16;
// In elements. PTX takes a 32-bit displacement in bytes.
constexpr int64_t kMaxDisplacement = 1 << 27;

bool IsLoad(const ir::Instruction& access) { return access.opcode == kLoad; }

// The most bytes that one instruction of the access can move.
int ChunkBytes(const ir::Instruction& access) {
  const int element = SizeOf(access.type.dtype);
  return std::clamp(access.alignment, element,
                    std::min(kWidestAccess, element * access.type.lanes));
}

std::string PtxType(DType dtype) {
  if (dtype == kF32 || dtype == kF64) return std::string(NameOf(dtype));
  return Format("{}{}", IsSigned(dtype) ? "s" : "u", BitsOf(dtype));
}

}  // namespace

MemoryEmitter::MemoryEmitter(Writer& writer, const ir::Kernel& kernel,
                             const std::vector<bool>& overlapping,
                             std::span<const Registers> values)
    : writer_(writer), kernel_(kernel), values_(values), facts_(kernel.memories.size()) {
  std::vector<bool> changes = overlapping;
  for (const ir::Instruction& access : kernel.code) {
    if (access.memory < 0) continue;
    const ir::Memory& memory = kernel.memories[access.memory];
    Facts& facts = facts_[access.memory];
    facts.used = true;
    const bool lane_mask = (IsLoad(access) || access.opcode == kStore) && ir::MaskOf(access) >= 0 &&
                           kernel.code[ir::MaskOf(access)].type.lanes > 1;
    facts.packed &= IsSubword(memory.dtype) && ChunkBytes(access) >= 4 && !lane_mask;
    const bool reads =
        (IsLoad(access) && access.hint != ir::Hint::kVolatile) || access.opcode == kPrefetch;
    if (memory.space == Space::kGlobal && !reads) changes[memory.argument] = true;
  }
  for (size_t i = 0; i < facts_.size(); ++i) {
    const ir::Memory& memory = kernel.memories[i];
    facts_[i].read_only =
        memory.space == Space::kGlobal && facts_[i].used && !changes[memory.argument];
  }
}

uint32_t MemoryEmitter::Declare(const std::string& kernel_name) {
  const SharedLayout shared = LayOutSharedMemory(kernel_);
  for (size_t i = 0; i < facts_.size(); ++i) {
    const ir::Memory& memory = kernel_.memories[i];
    facts_[i].shared_offset = shared.offsets[i];
    if (!facts_[i].used || memory.space != Space::kLocal) continue;
    const int64_t bytes = memory.size * SizeOf(memory.dtype);
    const int64_t size = facts_[i].packed ? RoundUp(bytes, 4) / 4 : memory.size;
    writer_.Line(Format("{} m{}[{}];", CType(memory.dtype), i, std::max<int64_t>(size, 1)));
  }
  if (shared.bytes > 0) {
    writer_.Line(
        Format("extern __shared__ __align__({}) char {}_shared[];", shared.alignment, kernel_name));
    writer_.Line(Format("u32 shared = __cvta_generic_to_shared({}_shared);", kernel_name));
  }
  return static_cast<uint32_t>(shared.bytes);
}

Registers MemoryEmitter::Emit(const ir::Instruction& access) {
  const Space space = kernel_.memories[access.memory].space;
  if (IsLoad(access) || access.opcode == kStore) {
    return space == Space::kLocal ? AccessLocal(access) : LoadOrStore(access);
  }
  if (access.opcode == kPrefetch && space != Space::kGlobal) return {};
  KILN_CHECK(space != Space::kLocal);
  const Registers& offset = values_[access.operands[0]];
  const std::string address = AddressOf(access.memory, offset.Lane(0), offset.type.dtype);
  if (access.opcode == kAddress) return writer_.Declare({access.type, {address}});
  if (access.opcode == kPrefetch) {
    writer_.Effect("prefetch.global.L2 [%0];", {}, {AddressOperand(access, address)});
    return {};
  }
  const DType dtype = access.type.dtype;
  Registers old = writer_.Declare({access.type, {""}});
  writer_.Effect(Format("atom.{}.add.u{} %0, [%1], %2;",
                        space == Space::kShared ? "shared" : "global", BitsOf(dtype)),
                 {PtxOperand("=", dtype, old.parts[0])},
                 {AddressOperand(access, address),
                  PtxOperand("", dtype, values_[access.operands[1]].Lane(0))});
  return old;
}

std::string MemoryEmitter::AddressOf(int memory, const std::string& offset,
                                     DType offset_type) const {
  const ir::Memory& declared = kernel_.memories[memory];
  if (declared.space == Space::kShared) {
    return Format("shared + (u32){} * {} + {}", offset, SizeOf(declared.dtype),
                  facts_[memory].shared_offset);
  }
  return Format("a{} + (u64){} * {}", declared.argument, AsNumber(offset_type, offset),
                SizeOf(declared.dtype));
}

MemoryEmitter::Address MemoryEmitter::Locate(const ir::Instruction& access, int lane) {
  ir::SplitOffset offset = ir::Split(kernel_, access.operands[0]);
  if (offset.displacement > kMaxDisplacement) offset = {access.operands[0]};
  const Registers& base = values_[offset.base];
  const bool scattered = base.type.lanes > 1;
  return {AddressOf(access.memory, base.Lane(scattered ? lane : 0), base.type.dtype),
          (offset.displacement + (scattered ? 0 : lane)) * SizeOf(access.type.dtype)};
}

std::string MemoryEmitter::AddressOperand(const ir::Instruction& access,
                                          const std::string& address) const {
  const bool is_shared = kernel_.memories[access.memory].space == Space::kShared;
  return PtxOperand("", is_shared ? kU32 : kU64, address);
}

std::string MemoryEmitter::Mnemonic(const ir::Instruction& access) const {
  const std::string verb = IsLoad(access) ? "ld" : "st";
  const bool is_volatile = access.hint == ir::Hint::kVolatile;
  if (kernel_.memories[access.memory].space == Space::kShared) {
    return verb + (is_volatile ? ".volatile.shared" : ".shared");
  }
  if (is_volatile) return verb + ".relaxed.gpu.global";
  return Format("{}.global{}{}", verb, access.hint == ir::Hint::kStreaming ? ".cs" : "",
                IsReadOnly(access.memory) ? ".nc" : "");
}

// Empty if there is no mask.
std::string MemoryEmitter::MaskLane(const ir::Instruction& access, int lane) const {
  if (ir::MaskOf(access) < 0) return "";
  const Registers& mask = values_[ir::MaskOf(access)];
  return mask.Lane(mask.type.lanes > 1 ? lane : 0);
}

Registers MemoryEmitter::NewResult(const ir::Instruction& load, bool packed) {
  const int count = packed ? load.type.lanes * SizeOf(load.type.dtype) / 4 : load.type.lanes;
  return writer_.Declare({load.type, Expressions(count, ir::MaskOf(load) < 0 ? "" : "0"), packed});
}

Registers MemoryEmitter::LoadOrStore(const ir::Instruction& access) {
  const int chunk_bytes = ChunkBytes(access);
  if (chunk_bytes == SizeOf(access.type.dtype) || chunk_bytes < 4) return AccessLanes(access);

  const bool packed = IsSubword(access.type.dtype);
  Registers data = IsLoad(access) ? NewResult(access, packed) : values_[access.operands[1]];
  if (packed) data = Registers::FromWords(data.type, data.Words());
  const ir::Id mask = ir::MaskOf(access);
  if (mask < 0 || values_[mask].type.lanes == 1) {
    AccessChunks(access, data, chunk_bytes, MaskLane(access, 0));
    return data;
  }
  writer_.Open(Format("if ({})", Join(values_[mask].parts, " & ")));
  AccessChunks(access, data, chunk_bytes, "");
  writer_.Else();
  const Registers lanes = AccessLanes(access);
  if (IsLoad(access)) {
    const Expressions parts = packed ? lanes.Words() : lanes.parts;
    for (size_t i = 0; i < parts.size(); ++i)
      writer_.Line(Format("{} = {};", data.parts[i], parts[i]));
  }
  writer_.Close();
  return data;
}

Registers MemoryEmitter::AccessLanes(const ir::Instruction& access) {
  Registers data = IsLoad(access) ? NewResult(access, false) : values_[access.operands[1]];
  for (int lane = 0; lane < access.type.lanes; ++lane) {
    const std::string part = data.Lane(lane);
    Transfer(access, Locate(access, lane), access.type.dtype, {&part, 1}, MaskLane(access, lane));
  }
  return data;
}

void MemoryEmitter::AccessChunks(const ir::Instruction& access, const Registers& data,
                                 int chunk_bytes, const std::string& predicate) {
  const size_t count = chunk_bytes / SizeOf(data.PartType());
  Address address = Locate(access, 0);
  for (size_t i = 0; i < data.parts.size(); i += count) {
    Transfer(access, address, data.PartType(), std::span(data.parts).subspan(i, count), predicate);
    address.displacement += chunk_bytes;
  }
}

void MemoryEmitter::Transfer(const ir::Instruction& access, const Address& address, DType dtype,
                             std::span<const std::string> registers, const std::string& predicate) {
  const size_t count = registers.size();
  const std::string_view modifier = !IsLoad(access) ? "" : predicate.empty() ? "=" : "+";
  Expressions outputs;
  Expressions inputs;
  Expressions slots;
  for (const std::string& name : registers) {
    slots.push_back(Format("%{}", slots.size()));
    (IsLoad(access) ? outputs : inputs).push_back(PtxOperand(modifier, dtype, name));
  }
  inputs.push_back(AddressOperand(access, address.base));

  const std::string data = count == 1 ? slots[0] : Format("{{{}}}", Join(slots));
  const std::string place = Format("[%{}+{}]", count, address.displacement);
  std::string ptx =
      Format("{}{}.{} {}, {};", Mnemonic(access), count > 1 ? Format(".v{}", count) : "",
             PtxType(dtype), IsLoad(access) ? data : place, IsLoad(access) ? place : data);
  if (!predicate.empty()) {
    ptx = Format("{{.reg .pred p; setp.ne.u32 p, %{}, 0; @p {}}}", count + 1, ptx);
    inputs.push_back(PtxOperand("", kBool, predicate));
  }
  writer_.Effect(ptx, outputs, inputs);
}

// Plain C++, so that an array with constant indices dissolves into registers.
Registers MemoryEmitter::AccessLocal(const ir::Instruction& access) {
  const bool packed = facts_[access.memory].packed;
  const Registers& offset = values_[access.operands[0]];
  Registers data = IsLoad(access) ? NewResult(access, packed) : values_[access.operands[1]];
  const Expressions parts = packed ? data.Words() : data.Lanes();
  for (int i = 0; i < std::ssize(parts); ++i) {
    const bool scattered = offset.type.lanes > 1;
    const std::string start = Format("(int){}", offset.Lane(scattered ? i : 0));
    const std::string element =
        Format("m{}[{} + {}]", access.memory,
               packed ? Format("({} >> {})", start, SizeOf(access.type.dtype) == 1 ? 2 : 1) : start,
               scattered ? 0 : i);
    const std::string predicate = MaskLane(access, i);
    writer_.Line(Format("{}{} = {};", predicate.empty() ? "" : Format("if ({}) ", predicate),
                        IsLoad(access) ? parts[i] : element, IsLoad(access) ? element : parts[i]));
  }
  return data;
}

}  // namespace kiln::cuda
