#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kiln/codegen/cuda/resources.h"
#include "tests/simulator/machine/barriers.h"
#include "tests/simulator/machine/races.h"
#include "tests/simulator/machine/warp.h"

namespace kiln::simulator {

// What a kernel may touch through one address.
struct Buffer {
  std::string name;
  int64_t begin = 0;  // In bytes from that address.
  int64_t end = 0;
  int alignment = 1;  // What is promised of the address, whatever it happens to be.
  bool is_writable = true;
};

// One thread's access.
struct Access {
  int thread;  // Of the warp.
  int memory;
  int64_t offset;  // In bytes.
  int bytes;
  int alignment;
  int rank = -1;  // For shared memory: another block of the cluster.
};

// A kernel's memories during one launch. Every access is checked, and may throw Offence.
class Memories {
 public:
  // `buffers` has an entry for each argument.
  Memories(const ir::Kernel& kernel, std::span<const uint64_t> arguments,
           std::span<const Buffer> buffers);

  // Poisons the shared and local arrays.
  void StartCluster();
  // As kAddress gives it.
  uint64_t AddressOf(int memory, uint64_t element = 0) const {
    return arrays_[memory].address + element * arrays_[memory].element_bytes;
  }

  const std::byte* Read(const Warp& warp, const Access& access, Use use = Use::kRead) {
    return Touch(warp, access, Locate(warp, access), use);
  }
  void Write(const Warp& warp, const Access& access, const void* bytes, Use use = Use::kWrite);
  // For an atomic.
  std::byte* Update(const Warp& warp, const Access& access, Use use);

  RaceDetector& races() { return races_; }
  Barriers& barriers() { return barriers_; }
  // The last write to each block from each warp of another, which the block must outlive.
  struct RemoteWrite {
    int rank;
    RaceDetector::Visit visit;
    size_t step;
  };
  std::span<const RemoteWrite> remote_writes() const { return remote_writes_; }
  int64_t write_count() const { return write_count_; }

 private:
  struct Array {
    Buffer buffer;
    uint64_t address = 0;
    int element_bytes = 0;
    std::byte* data = nullptr;
    int64_t thread_stride = 0;
    int64_t block_stride = 0;
    bool is_shared = false;
  };

  static int RankOf(const Warp& warp, const Access& access) {
    return access.rank < 0 ? warp.rank : access.rank;
  }

  std::byte* Locate(const Warp& warp, const Access& access) const {
    const Array& array = arrays_[access.memory];
    const Buffer& buffer = array.buffer;
    if (access.offset < buffer.begin || access.offset > buffer.end - access.bytes ||
        ((access.offset | buffer.alignment) & (access.alignment - 1)) != 0 ||
        access.rank >= cluster_) {
      Refuse(access);
    }
    return array.data + RankOf(warp, access) * array.block_stride +
           (warp.first_thread + access.thread) * array.thread_stride + access.offset;
  }
  std::byte* Touch(const Warp& warp, const Access& access, std::byte* place, Use use) {
    if (arrays_[access.memory].is_shared) CheckRace(warp, access, place, use);
    return place;
  }
  std::byte* LocateForWriting(const Warp& warp, const Access& access);
  [[noreturn]] void Refuse(const Access& access) const;
  void CheckRace(const Warp& warp, const Access& access, const std::byte* place, Use use);

  int cluster_;
  int block_warps_;
  cuda::SharedLayout layout_;
  int64_t shared_stride_;  // From one block's shared memory to the next.
  std::vector<std::byte> shared_;
  std::vector<std::byte> local_;
  std::vector<Array> arrays_;  // By ir::Kernel::memories.
  RaceDetector races_;
  Barriers barriers_;
  std::vector<RemoteWrite> remote_writes_;
  int64_t write_count_ = 0;
};

}  // namespace kiln::simulator
