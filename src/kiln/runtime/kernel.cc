#include "kiln/runtime/kernel.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "kiln/runtime/artifact.h"
#include "kiln/runtime/cuda/device.h"
#include "kiln/runtime/executor.h"

namespace kiln {
namespace {

std::unique_ptr<Executor> CheckAndLoad(Artifact& artifact) {
  CheckArtifact(artifact);
  return artifact.target.is_cuda() ? MakeCudaExecutor(artifact) : MakeHostExecutor(artifact);
}

}  // namespace

Target ResolveTarget(std::string_view text, int device) {
  if (text == "host") return Target::Host();
  if (text == "cuda") return cuda::TargetOf(device);
  return Target::Parse(text);
}

Kernel::Kernel(std::string_view artifact_bytes, TensorNames names)
    : Kernel(ParseArtifact(artifact_bytes), std::move(names)) {}

Kernel::Kernel(Artifact artifact, TensorNames names)
    : Kernel(artifact.target, std::move(artifact.plan), CheckAndLoad(artifact), std::move(names)) {}

Kernel::Kernel(const Target& target, Plan&& plan, std::unique_ptr<Executor> executor,
               TensorNames names)
    : target_(target),
      plan_(std::move(plan)),
      names_(std::move(names)),
      executor_(std::move(executor)) {
  static std::atomic<uint64_t> last_id = 0;
  id_ = ++last_id;
  std::ranges::sort(plan_.aliases);  // A launch searches them.
}

Kernel::~Kernel() = default;

void Kernel::Launch(std::span<const DLTensor> inputs, std::span<const DLTensor> outputs,
                    const LaunchOptions& options) const {
  Call(*this, inputs, options.scalars).Run(outputs, options);
}

void Kernel::Check() const {
  executor_->Wait();
  executor_->Poll();
}

void Kernel::AssertFaults(const std::string& label) { executor_->AssertFaults(label); }

void Kernel::Poll() const { executor_->Poll(); }

}  // namespace kiln
