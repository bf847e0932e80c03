#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kiln/runtime/plan.h"

namespace kiln::host {

// A HostImage mapped for execution. Its pages are never writable and executable at once.
class LoadedImage {
 public:
  explicit LoadedImage(const HostImage& image);

  HostKernel kernel(uint32_t index) const {
    return reinterpret_cast<HostKernel>(pages_.get() + entries_[index]);
  }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* pages) const;
  };

  std::unique_ptr<std::byte, Unmap> pages_;
  std::vector<uint32_t> entries_;
};

}  // namespace kiln::host
