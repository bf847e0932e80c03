#include "kiln/runtime/executor.h"

#include <atomic>
#include <span>

#include "kiln/base/error.h"
#include "kiln/base/rounding.h"
#include "kiln/runtime/artifact.h"

namespace kiln {
namespace {

// The launch's temporary memory, from the caller's allocator if there is one.
class Temporary {
 public:
  Temporary(size_t bytes, const Allocator& allocator, Queue& queue)
      : allocator_(allocator), queue_(queue) {
    if (bytes == 0) return;
    if (allocator.allocate == nullptr) {
      address_ = queue.Allocate(bytes);
      return;
    }
    address_ = reinterpret_cast<uint64_t>(
        allocator.allocate(allocator.context, bytes + kScratchAlignment - 1));
    if (address_ == 0) {
      throw OutOfMemory(Format("the allocator could not give {} bytes of scratch", bytes));
    }
  }
  Temporary(const Temporary&) = delete;
  Temporary& operator=(const Temporary&) = delete;

  ~Temporary() {
    if (address_ == 0) return;
    if (allocator_.allocate == nullptr) {
      queue_.Release(address_);
    } else if (allocator_.release != nullptr) {
      allocator_.release(allocator_.context, reinterpret_cast<void*>(address_));
    }
  }

  uint64_t address() const { return RoundUp(address_, kScratchAlignment); }

 private:
  const Allocator& allocator_;
  Queue& queue_;
  uint64_t address_ = 0;
};

// Lays the staged tensors out from `start`, each with its first element aligned. Calls
// `place(tensor, address)` for each, and returns where they end.
uint64_t LayOut(std::span<Placement> tensors, uint64_t start, auto place) {
  for (Placement& tensor : tensors) {
    if (!tensor.staged) continue;
    const uint64_t address = RoundUp(start + (tensor.address - tensor.begin), kScratchAlignment);
    start = address + (tensor.end - tensor.address);
    place(tensor, address);
  }
  return start;
}

class StepRunner {
 public:
  StepRunner(const CheckedLaunch& launch, Queue& queue, uint64_t scratch)
      : workspace_(launch.workspace), queue_(queue), scratch_(scratch) {}

  void Run(std::span<const Step> steps) {
    for (size_t i = 0; i < steps.size(); ++i) {
      const Step& step = steps[i];
      const int64_t count = workspace_.table[step.count];
      if (step.kind == Step::Kind::kRepeat) {
        Repeat(step, count, steps.subspan(i + 1, step.body_steps));
        i += step.body_steps;
      } else if (count > 0 && step.kind == Step::Kind::kZero) {
        queue_.Zero(ValueOf(step.arguments[0]), count);
      } else if (count > 0) {
        workspace_.arguments.clear();
        for (const Argument& argument : step.arguments) {
          workspace_.arguments.push_back(ValueOf(argument));
        }
        queue_.Launch(step, count);
      }
    }
  }

 private:
  void Repeat(const Step& step, int64_t count, std::span<const Step> body) {
    const bool has_limit = !step.arguments.empty();
    exit_ = has_limit ? queue_.NewExitSignal() : ExitSignal{};
    for (iteration_ = 0; iteration_ < count; ++iteration_) {
      if (has_limit && IsPast(step.arguments[0])) break;
      Run(body);
    }
  }

  bool IsPast(const Argument& limit) const {
    if (exit_.word == nullptr) return iteration_ >= *reinterpret_cast<int64_t*>(ValueOf(limit));
    return std::atomic_ref(*exit_.word).load(std::memory_order_relaxed) == exit_.ticket;
  }

  uint64_t AddressOf(const Placement& tensor) const {
    return tensor.bytes() == 0 ? queue_.spare_address() : tensor.address;
  }

  uint64_t ValueOf(const Argument& argument) const {
    switch (argument.kind) {
      case Argument::Kind::kInput:
        return AddressOf(workspace_.inputs[argument.index]);
      case Argument::Kind::kOutput:
        return AddressOf(workspace_.outputs[argument.index]);
      case Argument::Kind::kScratch:
        return (scratch_ == 0 ? queue_.spare_address() : scratch_) +
               workspace_.table[argument.index];
      case Argument::Kind::kSlot:
        return workspace_.table[argument.index];
      case Argument::Kind::kScalar:
        return workspace_.scalars[argument.index];
      case Argument::Kind::kIteration:
        return iteration_;
      case Argument::Kind::kFault:
        return argument.index == 0 ? queue_.fault_address() : queue_.assertion_address();
      case Argument::Kind::kExit:
        return argument.index == 0 ? exit_.address : exit_.ticket;
    }
    Bug("unknown kind of argument");
  }

  Workspace& workspace_;
  Queue& queue_;
  uint64_t scratch_;
  int64_t iteration_ = 0;
  ExitSignal exit_;
};

}  // namespace

void RunPlan(const CheckedLaunch& launch, Queue& queue) {
  const auto& [plan, workspace, options, device] = launch;
  // One block holds the scratch, unless the caller gave it, and then the staged tensors.
  const size_t scratch_bytes = options.scratch.empty() ? workspace.table[plan.scratch_bytes] : 0;
  const auto measure = [](Placement&, uint64_t) {};
  const size_t bytes =
      LayOut(workspace.outputs, LayOut(workspace.inputs, scratch_bytes, measure), measure);
  const Temporary temporary(bytes, options.allocator, queue);

  const auto stage_input = [&](Placement& input, uint64_t address) {
    queue.Copy(address - (input.address - input.begin), input.begin, input.bytes());
    input.address = address;
  };
  const auto stage_output = [](Placement& output, uint64_t address) { output.address = address; };
  const uint64_t staging = temporary.address() + scratch_bytes;
  LayOut(workspace.outputs, LayOut(workspace.inputs, staging, stage_input), stage_output);

  const uint64_t scratch = options.scratch.empty()
                               ? temporary.address()
                               : reinterpret_cast<uint64_t>(options.scratch.data());
  StepRunner(launch, queue, scratch).Run(plan.steps);

  for (const Placement& output : workspace.outputs) {
    if (output.staged) queue.Copy(output.begin, output.address, output.bytes());
  }
}

const std::string& FaultMessage(const std::vector<std::string>& faults, uint32_t word) {
  static const std::string kUnknown = "a kernel reported a fault";
  return word - 1 < faults.size() ? faults[word - 1] : kUnknown;
}

}  // namespace kiln
