#include "tests/simulator/machine/memories.h"

#include <algorithm>
#include <cstring>

#include "kiln/base/format.h"
#include "kiln/base/rounding.h"

namespace kiln::simulator {
namespace {

using ir::Space;

int SmallestSharedElement(const ir::Kernel& kernel) {
  int bytes = SizeOf(kU32);
  for (const ir::Memory& memory : kernel.memories) {
    if (memory.space == Space::kShared) bytes = std::min(bytes, SizeOf(memory.dtype));
  }
  return bytes;
}

std::string_view Verb(Use use) {
  if (use == Use::kRead) return "read";
  return use == Use::kWrite || use == Use::kRewrite ? "write" : "atomic";
}

}  // namespace

Memories::Memories(const ir::Kernel& kernel, std::span<const uint64_t> arguments,
                   std::span<const Buffer> buffers)
    : cluster_(kernel.block.cluster),
      block_warps_(CeilDiv(kernel.block.threads, kWarpSize)),
      layout_(cuda::LayOutSharedMemory(kernel)),
      shared_stride_(RoundUp(layout_.bytes, kWidestGpuAccess)),
      shared_(shared_stride_ * cluster_),
      races_(block_warps_ * cluster_, std::ssize(shared_), SmallestSharedElement(kernel)) {
  int64_t local_bytes = 0;  // Of one thread.
  for (const ir::Memory& memory : kernel.memories) {
    const size_t i = arrays_.size();
    Array& array = arrays_.emplace_back();
    array.element_bytes = SizeOf(memory.dtype);
    if (memory.space == Space::kGlobal) {
      array.buffer = buffers[memory.argument];
      array.address = arguments[memory.argument];
      array.data = reinterpret_cast<std::byte*>(array.address);
      continue;
    }
    array.is_shared = memory.space == Space::kShared;
    array.buffer = {.name = Format("{} array m{}", array.is_shared ? "shared" : "local", i),
                    .end = memory.size * SizeOf(memory.dtype),
                    .alignment = std::max(memory.alignment, SizeOf(memory.dtype))};
    array.address = array.is_shared ? layout_.offsets[i] : local_bytes;
    if (!array.is_shared) local_bytes += array.buffer.end;
  }
  local_.resize(local_bytes * kernel.block.threads * cluster_);
  for (size_t i = 0; i < arrays_.size(); ++i) {
    Array& array = arrays_[i];
    if (kernel.memories[i].space == Space::kGlobal) continue;
    array.data = (array.is_shared ? shared_ : local_).data() + array.address;
    array.thread_stride = array.is_shared ? 0 : local_bytes;
    array.block_stride = array.is_shared ? shared_stride_ : local_bytes * kernel.block.threads;
  }
}

void Memories::StartCluster() {
  std::ranges::fill(shared_, std::byte{kPoison});
  std::ranges::fill(local_, std::byte{kPoison});
  races_.Reset();
  barriers_ = {};
  remote_writes_.clear();
}

void Memories::Write(const Warp& warp, const Access& access, const void* bytes, Use use) {
  std::byte* place = LocateForWriting(warp, access);
  if (arrays_[access.memory].is_shared) {
    const bool rewrites = use == Use::kWrite && std::memcmp(place, bytes, access.bytes) == 0;
    CheckRace(warp, access, place, rewrites ? Use::kRewrite : use);
  }
  std::memcpy(place, bytes, access.bytes);
}

std::byte* Memories::Update(const Warp& warp, const Access& access, Use use) {
  return Touch(warp, access, LocateForWriting(warp, access), use);
}

std::byte* Memories::LocateForWriting(const Warp& warp, const Access& access) {
  const Buffer& buffer = arrays_[access.memory].buffer;
  if (!buffer.is_writable) throw Offence{access.thread, "writes to " + buffer.name};
  ++write_count_;
  return Locate(warp, access);
}

void Memories::Refuse(const Access& access) const {
  const auto& [name, begin, end, alignment, is_writable] = arrays_[access.memory].buffer;
  std::string what =
      Format("accesses {} bytes at byte {} of {}, ", access.bytes, access.offset, name);
  if (access.rank >= cluster_) {
    what += Format("in block {} of a cluster of {}", access.rank, cluster_);
  } else if (access.offset < begin || access.offset > end - access.bytes) {
    what += Format("which is outside its bytes [{}, {})", begin, end);
  } else {
    what += Format("which is aligned to {}, and claims an alignment of {}",
                   1 << std::countr_zero<uint64_t>(access.offset | alignment), access.alignment);
  }
  throw Offence{access.thread, what};
}

void Memories::CheckRace(const Warp& warp, const Access& access, const std::byte* place, Use use) {
  const RaceDetector::Visit visit = races_.VisitOf(warp.index, access.thread, use);
  if (const int rank = RankOf(warp, access); rank != warp.rank) {
    std::erase_if(remote_writes_, [&](const RemoteWrite& earlier) {
      return earlier.rank == rank && earlier.visit.warp == visit.warp;
    });
    remote_writes_.push_back({rank, visit, warp.next_step - 1});
  }
  const auto other = races_.Note(visit, place - shared_.data(), access.bytes);
  if (!other) return;
  throw Offence{access.thread,
                Format("its {} at byte {} of {} races with the {} by thread {} of block {}",
                       Verb(use), access.offset, arrays_[access.memory].buffer.name,
                       Verb(other->use), other->warp % block_warps_ * kWarpSize + other->thread,
                       warp.block - warp.rank + other->warp / block_warps_)};
}

}  // namespace kiln::simulator
