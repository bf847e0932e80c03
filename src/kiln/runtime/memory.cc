#include "kiln/runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "kiln/base/rounding.h"
#include "kiln/runtime/artifact.h"

namespace kiln {
namespace {

constexpr size_t kHugePageBytes = 2 << 20;
constexpr size_t kMostBytesKept = 256 << 20;

}  // namespace

HostMemory AllocateHostMemory(size_t bytes) {
  const bool huge = bytes >= 2 * kHugePageBytes;
  const size_t alignment = huge ? kHugePageBytes : kScratchAlignment;
  const size_t size = RoundUp(std::max<size_t>(bytes, 1), alignment);
  HostMemory memory(static_cast<std::byte*>(std::aligned_alloc(alignment, size)));
  if (!memory) throw OutOfMemory(Format("out of memory: cannot allocate {} bytes", bytes));
  // Huge pages make the first touch several times cheaper. The advice may be ignored.
  if (huge) madvise(memory.get(), size, MADV_HUGEPAGE);
  return memory;
}

std::byte* Arena::Get(size_t bytes) {
  if (bytes > capacity_) {
    *this = {};
    const size_t capacity = bytes <= kMostBytesKept ? std::bit_ceil(bytes) : bytes;
    memory_ = AllocateHostMemory(capacity);
    capacity_ = capacity;
  }
  return memory_.get();
}

void Arena::Trim() {
  if (capacity_ > kMostBytesKept) *this = {};
}

}  // namespace kiln
