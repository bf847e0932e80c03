#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/base/number.h"
#include "kiln/base/target.h"
#include "kiln/runtime/kiln.h"
#include "kiln/runtime/plan.h"
#include "kiln/runtime/tensor.h"

namespace kiln {

// Reads any target. "host" and "cuda" are this machine's CPU and its GPU number `device`; with no
// usable GPU, "cuda" throws kUnavailable.
Target ResolveTarget(std::string_view text, int device = 0);

// The caller's source of temporary memory on the launch's device.
struct Allocator {
  // Gives memory of any alignment, or null.
  void* (*allocate)(void* context, size_t bytes) = nullptr;
  // Called before the launch returns. On a GPU the work is then only enqueued, so the memory must
  // be reused in the stream's order.
  void (*release)(void* context, void* memory) = nullptr;
  void* context = nullptr;
};

// The caller's threads, in place of OpenMP's.
struct ParallelFor {
  // Calls job(state, i) for each i in [0, count), in any order and on any threads, and waits.
  void (*run)(void* context, int count, void (*job)(void* state, int index), void* state) = nullptr;
  void* context = nullptr;
};

struct LaunchOptions {
  std::span<const Number> scalars;
  void* stream = nullptr;  // A CUstream. A default stream is the current context's.
  // At least Call::scratch_bytes(), aligned to 256 bytes. If empty, it comes from `allocator`,
  // or else from memory that kiln keeps for reuse.
  std::span<std::byte> scratch;
  Allocator allocator;
  ParallelFor parallel_for;
  int threads = 0;  // 0 means OpenMP's count, which respects affinity and OMP_NUM_THREADS.
};

// What messages call a kernel's tensors, since an artifact holds only positions.
struct TensorNames {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

class Executor;
struct Workspace;

// A loaded artifact. Thread-safe. It runs on whichever GPU its tensors are on.
class Kernel {
 public:
  // Throws kInvalid for damaged bytes, and kIncompatible if this CPU cannot run the code. If this
  // thread has a CUDA context, CUDA code is loaded into it now, which waits for that context's
  // work.
  explicit Kernel(std::string_view artifact_bytes, TensorNames names = {});
  explicit Kernel(Artifact artifact, TensorNames names = {});
  // Runs a sound plan on the caller's own executor, such as a simulator.
  Kernel(const Target& target, Plan&& plan, std::unique_ptr<Executor> executor, TensorNames names);
  ~Kernel();

  const Target& target() const { return target_; }
  // The signature: its inputs, outputs and scalar_count.
  const Plan& plan() const { return plan_; }
  const TensorNames& names() const { return names_; }

  // Gives the right result, or throws kInvalid before it writes anything. Any alignment will do,
  // and outputs may overlap inputs. On a GPU it only enqueues.
  // An out-of-range index throws kFault: at once on the host, and on a GPU from the next launch
  // or from Check().
  void Launch(std::span<const DLTensor> inputs, std::span<const DLTensor> outputs,
              const LaunchOptions& options = {}) const;
  void Launch(std::initializer_list<DLTensor> inputs, std::initializer_list<DLTensor> outputs,
              const LaunchOptions& options = {}) const {
    Launch(std::span(inputs), std::span(outputs), options);
  }

  // Waits for the GPUs that this kernel has run on, and throws any fault not yet reported.
  void Check() const;
  // The same without waiting.
  void Poll() const;
  // Starts each fault's message with `label`. On a GPU a fault then is a device-side assertion, as
  // PyTorch's are, which prints the message and ends the context. Call it before any launch.
  void AssertFaults(const std::string& label);

 private:
  friend class Call;

  Target target_;
  Plan plan_;
  TensorNames names_;
  uint64_t id_;  // Never reused, unlike an address.
  std::unique_ptr<Executor> executor_;
};

// A launch in two halves, for a caller that allocates the outputs in between. It borrows its
// arguments and stays on one thread.
class Call {
 public:
  // Checks the inputs' dtypes and shapes, and binds the symbols. It reads no data. A graph with
  // scalars in its extents needs `scalars` here, and the same ones in Run().
  Call(const Kernel& kernel, std::span<const DLTensor> inputs,
       std::span<const Number> scalars = {});
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  const KilnTensorType& output_type(size_t output) const;
  std::span<const int64_t> output_shape(size_t output) const {
    const KilnTensorType& type = output_type(output);
    return {type.shape, static_cast<size_t>(type.ndim)};
  }
  size_t scratch_bytes() const;
  // Whether Run() should return within some tens of microseconds. On a GPU it may always have to
  // wait for room in the stream.
  bool IsBrief() const;
  // Whether every input has the strides that the kernel was compiled for. Run() demands it.
  bool strides_match() const { return misfit_ == inputs_.size(); }

  void Run(std::span<const DLTensor> outputs, const LaunchOptions& options = {}) &&;

 private:
  struct Recycle {
    void operator()(Workspace* workspace) const;
  };

  const Kernel& kernel_;
  std::span<const DLTensor> inputs_;
  std::unique_ptr<Workspace, Recycle> workspace_;
  size_t misfit_ = 0;  // The first input with other strides.
};

}  // namespace kiln
