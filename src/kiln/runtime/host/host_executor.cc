#include <algorithm>
#include <array>
#include <cstring>

#include "kiln/base/error.h"
#include "kiln/base/rounding.h"
#include "kiln/runtime/artifact.h"
#include "kiln/runtime/executor.h"
#include "kiln/runtime/host/image.h"
#include "kiln/runtime/host/threads.h"

namespace kiln {
namespace {

constexpr int64_t kBlockBytes = 64 << 10;

// A HostKernel whose task is a block of bytes. Its arguments are the destination, the source (or
// 0, to clear) and the size.
void FillBlocks(const uint64_t* arguments, int64_t first, int64_t last, void* /*thread_scratch*/) {
  const uint64_t offset = first * kBlockBytes;
  const uint64_t bytes = std::min<uint64_t>(last * kBlockBytes, arguments[2]) - offset;
  void* to = reinterpret_cast<void*>(arguments[0] + offset);
  if (arguments[1] == 0) {
    std::memset(to, 0, bytes);
  } else {
    std::memcpy(to, reinterpret_cast<const void*>(arguments[1] + offset), bytes);
  }
}

class HostQueue final : public Queue {
 public:
  HostQueue(const host::LoadedImage& image, const CheckedLaunch& launch)
      : image_(image), workspace_(launch.workspace), options_(launch.options) {}

  uint64_t Allocate(size_t bytes) override {
    return reinterpret_cast<uint64_t>(workspace_.host_scratch.Get(bytes));
  }
  void Release(uint64_t /*address*/) override { workspace_.host_scratch.Trim(); }

  void Copy(uint64_t to, uint64_t from, size_t bytes) override {
    const std::array<uint64_t, 3> arguments{to, from, bytes};
    const auto work = static_cast<int64_t>(bytes);
    const int64_t blocks = CeilDiv(work, kBlockBytes);
    host::RunTasks({FillBlocks, arguments.data(), blocks, work, 0}, options_);
  }
  void Zero(uint64_t address, size_t bytes) override { Copy(address, 0, bytes); }

  void Launch(const Step& step, int64_t tasks) override {
    const std::vector<int64_t>& table = workspace_.table;
    host::RunTasks({image_.kernel(step.kernel), workspace_.arguments.data(), tasks,
                    table[step.work], static_cast<size_t>(table[step.thread_scratch])},
                   options_);
  }

  uint64_t fault_address() override { return reinterpret_cast<uint64_t>(&fault_); }
  uint64_t spare_address() override {
    alignas(kScratchAlignment) static std::array<std::byte, kScratchAlignment> spare;
    return reinterpret_cast<uint64_t>(spare.data());
  }

  uint32_t fault() const { return fault_; }

 private:
  const host::LoadedImage& image_;
  Workspace& workspace_;
  const LaunchOptions& options_;
  uint32_t fault_ = 0;
};

class HostExecutor final : public Executor {
 public:
  explicit HostExecutor(const HostImage& image) : image_(image) {}

  void Run(const CheckedLaunch& launch) override {
    HostQueue queue(image_, launch);
    RunPlan(launch, queue);
    if (queue.fault() != 0) {
      throw Error(ErrorCode::kFault, prefix_ + FaultMessage(launch.plan.faults, queue.fault()));
    }
  }

  void AssertFaults(const std::string& label) override { prefix_ = label + ": "; }

 private:
  host::LoadedImage image_;
  std::string prefix_;
};

}  // namespace

std::unique_ptr<Executor> MakeHostExecutor(const Artifact& artifact) {
  if (const Target cpu = Target::Host(); !cpu.Runs(artifact.target)) {
    Fail(ErrorCode::kIncompatible,
         "the kernel was compiled for {}, but this CPU is {}: compile it for the target host",
         artifact.target.ToString(), cpu.ToString());
  }
  return std::make_unique<HostExecutor>(artifact.host);
}

}  // namespace kiln
