#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kiln/codegen/cuda/writer.h"

namespace kiln::cuda {

// Lays out a kernel's memories and writes its accesses. Global and shared ones are inline PTX,
// which fixes their width, caching and order, and makes a mask a predicate instead of a branch.
class MemoryEmitter {
 public:
  // `values` is indexed by ir::Id, and is filled in as the kernel is written.
  MemoryEmitter(Writer& writer, const ir::Kernel& kernel, const std::vector<bool>& overlapping,
                std::span<const Registers> values);

  // Declares the arrays, and gives the bytes of shared memory that they take.
  uint32_t Declare(const std::string& kernel_name);

  Registers Emit(const ir::Instruction& access);

  // Whether the load bypasses coherence, and so may be issued at any time.
  bool IsReadOnly(int memory) const { return facts_[memory].read_only; }

 private:
  struct Facts {
    bool used = false;
    bool read_only = true;
    bool packed = true;  // A local array of narrow elements that is only accessed in whole words.
    int64_t shared_offset = 0;
  };

  // A register, and a constant to add to it.
  struct Address {
    std::string base;
    int64_t displacement = 0;
  };

  std::string AddressOf(int memory, const std::string& offset, DType offset_type) const;
  Address Locate(const ir::Instruction& access, int lane);
  std::string AddressOperand(const ir::Instruction& access, const std::string& address) const;
  std::string Mnemonic(const ir::Instruction& access) const;
  std::string MaskLane(const ir::Instruction& access, int lane) const;
  Registers NewResult(const ir::Instruction& load, bool packed);

  Registers LoadOrStore(const ir::Instruction& access);
  Registers AccessLanes(const ir::Instruction& access);
  void AccessChunks(const ir::Instruction& access, const Registers& data, int chunk_bytes,
                    const std::string& predicate);
  void Transfer(const ir::Instruction& access, const Address& address, DType dtype,
                std::span<const std::string> registers, const std::string& predicate);
  Registers AccessLocal(const ir::Instruction& access);

  Writer& writer_;
  const ir::Kernel& kernel_;
  std::span<const Registers> values_;
  std::vector<Facts> facts_;
};

}  // namespace kiln::cuda
