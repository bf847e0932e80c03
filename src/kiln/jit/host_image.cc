#include "kiln/jit/host_image.h"

#include <llvm/ExecutionEngine/JITLink/aarch64.h>
#include <llvm/ExecutionEngine/JITLink/x86_64.h>
#include <llvm/ExecutionEngine/Orc/ObjectLinkingLayer.h>
#include <llvm/ExecutionEngine/Orc/SelfExecutorProcessControl.h>

#include <algorithm>
#include <memory>

#include "kiln/base/error.h"
#include "kiln/codegen/host/emit_llvm.h"

namespace kiln {
namespace {

namespace jitlink = llvm::jitlink;
namespace orc = llvm::orc;

constexpr uint64_t kStrictestSection = 64;
// Arm code finds its data by 4 KiB page, whatever the size of the system's pages.
constexpr uint64_t kArmPageBytes = 4096;
// ORC takes address 0 for a failure, so the image pretends to be here.
constexpr uint64_t kImageAddress = 1 << 16;

bool IsRelativeOnX86(const jitlink::Edge& edge) {
  using namespace jitlink::x86_64;
  const jitlink::Edge::Kind kind = edge.getKind();
  return kind == Delta32 || kind == Delta64 || kind == PCRel32 || kind == BranchPCRel32;
}

bool IsRelativeOnArm(const jitlink::Edge& edge) {
  using namespace jitlink::aarch64;
  const jitlink::Edge::Kind kind = edge.getKind();
  return kind == Delta32 || kind == Delta64 || kind == Page21 || kind == PageOffset12;
}

// Has JITLink lay out and fix up an object inside a HostImage, instead of in executable memory.
class ImageMemory : public jitlink::JITLinkMemoryManager {
 public:
  explicit ImageMemory(HostImage& image) : image_(image) {}

  void allocate(const jitlink::JITLinkDylib*, jitlink::LinkGraph& graph,
                OnAllocatedFunction done) override {
    const auto is_relative =
        graph.getTargetTriple().isAArch64() ? IsRelativeOnArm : IsRelativeOnX86;
    for (const jitlink::Block* block : graph.blocks()) {
      if (!std::ranges::all_of(block->edges(), is_relative)) {
        return done(llvm::createStringError("the code is not position-independent"));
      }
    }
    if (llvm::Error error = Place(graph)) return done(std::move(error));
    ListImports(graph);
    done(std::make_unique<Allocation>());
  }

  void deallocate(std::vector<FinalizedAlloc> allocations, OnDeallocatedFunction done) override {
    for (FinalizedAlloc& allocation : allocations) allocation.release();
    done(llvm::Error::success());
  }

 private:
  class Allocation : public InFlightAlloc {
    void abandon(OnAbandonedFunction done) override { done(llvm::Error::success()); }
    void finalize(OnFinalizedFunction done) override {
      done(FinalizedAlloc(orc::ExecutorAddr(kImageAddress)));
    }
  };

  llvm::Error Place(jitlink::LinkGraph& graph) {
    jitlink::BasicLayout layout(graph);
    uint64_t size = 0;
    for (auto& [group, segment] : layout.segments()) {
      if (segment.Alignment > kStrictestSection) {
        return llvm::createStringError("a section is aligned too strictly");
      }
      size = llvm::alignTo(size, segment.Alignment);
      segment.Addr = orc::ExecutorAddr(kImageAddress + size);
      size += segment.ContentSize + segment.ZeroFillSize;
    }
    image_.bytes.resize(llvm::alignTo(size, kStrictestSection));
    for (auto& [group, segment] : layout.segments()) {
      segment.WorkingMem = image_.bytes.data() + (segment.Addr.getValue() - kImageAddress);
    }
    return layout.apply();
  }

  void ListImports(jitlink::LinkGraph& graph) {
    for (const jitlink::Symbol* symbol : graph.defined_symbols()) {
      llvm::StringRef name = symbol->hasName() ? *symbol->getName() : "";
      if (!name.consume_front(host::kImportPrefix)) continue;
      const uint64_t offset = symbol->getAddress().getValue() - kImageAddress;
      image_.imports.push_back({name.str(), static_cast<uint32_t>(offset)});
    }
    std::ranges::sort(image_.imports, {}, &HostImage::Import::offset);
  }

  HostImage& image_;
};

llvm::Error Link(std::string_view object, HostImage& image) {
  auto process = orc::SelfExecutorProcessControl::Create();
  if (!process) return process.takeError();
  orc::ExecutionSession session(std::move(*process));
  std::string reported;
  session.setErrorReporter([&](llvm::Error error) { reported = llvm::toString(std::move(error)); });
  ImageMemory memory(image);
  orc::ObjectLinkingLayer layer(session, memory);
  // It has no other symbols, so a stray call to the C library or compiler-rt fails to link.
  orc::JITDylib& library = session.createBareJITDylib("kernel");

  const auto link = [&]() -> llvm::Error {
    auto buffer = llvm::MemoryBuffer::getMemBuffer(object, "", /*RequiresNullTerminator=*/false);
    if (llvm::Error error = layer.add(library, std::move(buffer))) return error;
    auto entry = session.lookup({&library}, host::kEntrySymbol);
    if (!entry) return llvm::createStringError(llvm::toString(entry.takeError()) + ": " + reported);
    image.entries.push_back(entry->getAddress().getValue() - kImageAddress);
    return llvm::Error::success();
  };
  llvm::Error linked = link();
  return llvm::joinErrors(std::move(linked), session.endSession());
}

}  // namespace

HostImage LinkHostImage(std::string_view object) {
  HostImage image;
  if (llvm::Error error = Link(object, image)) {
    Fail(ErrorCode::kInternal, "cannot link a kernel: {}", llvm::toString(std::move(error)));
  }
  return image;
}

HostImage JoinHostImages(std::span<const HostImage> images, const Target& target) {
  HostImage joined;
  for (const HostImage& image : images) {
    if (target.is_arm()) joined.bytes.resize(llvm::alignTo(joined.bytes.size(), kArmPageBytes));
    const auto start = static_cast<uint32_t>(joined.bytes.size());
    joined.bytes += image.bytes;
    for (const uint32_t entry : image.entries) joined.entries.push_back(start + entry);
    for (const auto& [name, offset] : image.imports)
      joined.imports.push_back({name, start + offset});
  }
  return joined;
}

}  // namespace kiln
