#include "kiln/runtime/host/image.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "kiln/base/error.h"

namespace kiln::host {
namespace {

// Searches the math library and the C library, and nothing else that the process has loaded.
void* FindImport(const std::string& name) {
  static void* const library = dlopen(LIBM_SO, RTLD_NOW | RTLD_LOCAL);
  void* address = library != nullptr ? dlsym(library, name.c_str()) : nullptr;
  if (address == nullptr) {
    Fail(ErrorCode::kIncompatible, "the kernel calls {}, which this machine's C library lacks",
         Quote(name));
  }
  return address;
}

[[noreturn]] void FailToMap() {
  Fail(ErrorCode::kUnavailable, "cannot map the kernel's code: {}", std::strerror(errno));
}

}  // namespace

void LoadedImage::Unmap::operator()(std::byte* pages) const { munmap(pages, bytes); }

LoadedImage::LoadedImage(const HostImage& image)
    : pages_(nullptr, Unmap{image.bytes.size()}), entries_(image.entries) {
  const size_t bytes = image.bytes.size();
  if (bytes == 0) return;
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (pages == MAP_FAILED) FailToMap();
  pages_.reset(static_cast<std::byte*>(pages));
  std::memcpy(pages, image.bytes.data(), bytes);
  for (const auto& [name, offset] : image.imports) {
    const auto address = reinterpret_cast<uint64_t>(FindImport(name));
    std::memcpy(pages_.get() + offset, &address, sizeof(address));
  }
  // An Arm core's instruction cache does not see stores.
  __builtin___clear_cache(static_cast<char*>(pages), static_cast<char*>(pages) + bytes);
  if (mprotect(pages, bytes, PROT_READ | PROT_EXEC) != 0) FailToMap();
}

}  // namespace kiln::host
