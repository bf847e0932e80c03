#include "tests/simulator/machine/simulator.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <set>
#include <utility>

#include "kiln/runtime/artifact.h"
#include "kiln/runtime/executor.h"
#include "tests/simulator/machine/grid.h"

namespace kiln::simulator {
namespace {

struct LoadedKernel {
  std::string name;
  ir::Kernel kernel;
  std::optional<Code> code;  // From its first launch, so an unused variant may be unsupported.
};

std::vector<Buffer> BuffersOf(const char* role, std::span<const Placement> tensors,
                              std::span<const TensorSpec> specs, bool is_writable) {
  std::vector<Buffer> buffers;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto from_first = [&](uint64_t x) {
      return static_cast<int64_t>(x - tensors[i].address);
    };
    buffers.push_back({Format("{} {}", role, i), from_first(tensors[i].begin),
                       from_first(tensors[i].end), static_cast<int>(specs[i].alignment),
                       is_writable});
  }
  return buffers;
}

class SimulatedQueue final : public Queue {
 public:
  SimulatedQueue(std::span<LoadedKernel> kernels, const CheckedLaunch& launch)
      : kernels_(kernels),
        workspace_(launch.workspace),
        inputs_(BuffersOf("input", workspace_.inputs, launch.plan.inputs, false)),
        outputs_(BuffersOf("output", workspace_.outputs, launch.plan.outputs, true)),
        scratch_bounds_{workspace_.table[launch.plan.scratch_bytes]} {
    for (const Step& step : launch.plan.steps) {
      for (const auto [kind, index] : step.arguments) {
        if (kind == Argument::Kind::kScratch) scratch_bounds_.insert(workspace_.table[index]);
      }
    }
  }

  uint64_t Allocate(size_t bytes) override {
    scratch_ = AllocateHostMemory(bytes);
    std::memset(scratch_.get(), kPoison, bytes);
    return reinterpret_cast<uint64_t>(scratch_.get());
  }
  void Release(uint64_t /*address*/) override { scratch_.reset(); }

  void Copy(uint64_t to, uint64_t from, size_t bytes) override {
    std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), bytes);
  }
  void Zero(uint64_t address, size_t bytes) override {
    std::memset(reinterpret_cast<void*>(address), 0, bytes);
  }

  void Launch(const Step& step, int64_t tasks) override {
    auto& [name, kernel, code] = kernels_[step.kernel];
    if (!code) code = Decode(kernel);
    std::vector<Buffer> buffers;
    buffers.reserve(step.arguments.size());
    for (const Argument& argument : step.arguments) buffers.push_back(BufferOf(argument));
    std::vector<MappedTensor> tensors;
    tensors.reserve(step.tensor_maps.size());
    for (const TensorMap& map : step.tensor_maps) tensors.push_back(Resolve(map, kernel));
    const size_t count = kernel.argument_count;
    for (int set = 0; set < kernel.argument_sets; ++set) {
      RunGrid({name, kernel, *code, tasks / kernel.argument_sets,
               std::span(workspace_.arguments).subspan(set * count, count),
               std::span(buffers).subspan(set * count, count), tensors});
    }
  }

  uint64_t fault_address() override { return reinterpret_cast<uint64_t>(&fault_); }
  // As on a GPU, the host learns of an exit only from a round that comes after it.
  ExitSignal NewExitSignal() override {
    return {&exit_word_, reinterpret_cast<uint64_t>(&exit_word_), exit_word_ + 1};
  }
  uint64_t spare_address() override { return kScratchAlignment; }  // No access gets that far.

  uint32_t fault() const { return fault_; }

 private:
  MappedTensor Resolve(const TensorMap& map, const ir::Kernel& kernel) const {
    if (map.shape.size() != 3) throw Unsupported("tensor maps that do not have three axes");
    const auto memory = std::ranges::find_if(kernel.memories, [&](const ir::Memory& each) {
      return each.space == ir::Space::kGlobal && std::cmp_equal(each.argument, map.argument);
    });
    MappedTensor tensor{static_cast<int>(memory - kernel.memories.begin()), map.element_bytes,
                        map.box_rows};
    const auto value_of = [&](Slot slot) { return workspace_.table[slot]; };
    std::ranges::transform(map.shape, tensor.shape.begin(), value_of);
    std::ranges::transform(map.strides, tensor.strides.begin(), value_of);
    return tensor;
  }

  Buffer BufferOf(const Argument& argument) const {
    switch (argument.kind) {
      case Argument::Kind::kInput:
        return inputs_[argument.index];
      case Argument::Kind::kOutput:
        return outputs_[argument.index];
      case Argument::Kind::kScratch: {
        // A plan does not keep a temporary's size, so it ends where the next one starts.
        const int64_t start = workspace_.table[argument.index];
        const auto next = scratch_bounds_.upper_bound(start);
        return {Format("the temporary at {}", start), 0,
                next == scratch_bounds_.end() ? 0 : *next - start, kScratchAlignment};
      }
      case Argument::Kind::kFault:
        return {"the fault word", 0, sizeof(fault_), sizeof(fault_)};
      case Argument::Kind::kExit:
        return {"the exit word", 0, sizeof(exit_word_), sizeof(exit_word_)};
      default:
        return {"a number"};
    }
  }

  std::span<LoadedKernel> kernels_;
  Workspace& workspace_;
  std::vector<Buffer> inputs_;
  std::vector<Buffer> outputs_;
  std::set<int64_t> scratch_bounds_;
  HostMemory scratch_;
  uint32_t fault_ = 0;
  uint64_t exit_word_ = 0;
};

class SimulatedExecutor final : public Executor {
 public:
  explicit SimulatedExecutor(std::vector<LoadedKernel> kernels) : kernels_(std::move(kernels)) {}

  void Run(const CheckedLaunch& launch) override {
    SimulatedQueue queue(kernels_, launch);
    RunPlan(launch, queue);
    if (queue.fault() != 0) {
      throw Error(ErrorCode::kFault, FaultMessage(launch.plan.faults, queue.fault()));
    }
  }

  void AssertFaults(const std::string& /*label*/) override {
    throw Unsupported("device-side assertions");
  }

 private:
  std::vector<LoadedKernel> kernels_;
};

}  // namespace

std::unique_ptr<Kernel> Load(ScheduledProgram program, const Target& target, TensorNames names) {
  KILN_CHECK(target.is_cuda());
  std::vector<LoadedKernel> kernels;
  for (size_t i = 0; i < program.kernels.size(); ++i) {
    const std::string name = Format("kernel {} ({})", i, program.summaries[i].schedule);
    if (const auto excess = cuda::ExceededLimit(program.kernels[i], target)) {
      throw Violation(Format("{} {}", name, *excess));
    }
    kernels.push_back({name, std::move(program.kernels[i])});
  }
  return std::make_unique<Kernel>(target, std::move(program.plan),
                                  std::make_unique<SimulatedExecutor>(std::move(kernels)),
                                  std::move(names));
}

}  // namespace kiln::simulator
