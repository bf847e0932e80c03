#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "kiln/runtime/kernel.h"
#include "kiln/runtime/workspace.h"

namespace kiln {

// A launch that has passed every check.
struct CheckedLaunch {
  const Plan& plan;
  Workspace& workspace;
  const LaunchOptions& options;
  int device;
};

// An artifact's code, loaded for its target.
class Executor {
 public:
  virtual ~Executor() = default;

  virtual void Run(const CheckedLaunch& launch) = 0;
  // Waits for the launches that are still running.
  virtual void Wait() {}
  // Throws a fault from a launch that had already returned.
  virtual void Poll() {}
  // See Kernel.
  virtual void AssertFaults(const std::string& label) = 0;
};

std::unique_ptr<Executor> MakeHostExecutor(const Artifact& artifact);
// Takes the artifact's modules and kernels.
std::unique_ptr<Executor> MakeCudaExecutor(Artifact& artifact);

// How a device that runs behind the host tells it that a repeat has ended. Nobody waits for it.
struct ExitSignal {
  uint64_t* word = nullptr;  // It may be shared, so it counts only when it holds the ticket.
  uint64_t address = 0;      // The word, as kernels see it.
  uint64_t ticket = 0;       // Never given twice.
};

// What a plan asks of a device during one launch. The operations take effect in order.
class Queue {
 public:
  virtual ~Queue() = default;

  // Temporary memory, aligned as scratch is. A launch allocates at most once.
  virtual uint64_t Allocate(size_t bytes) = 0;
  virtual void Release(uint64_t address) = 0;
  virtual void Copy(uint64_t to, uint64_t from, size_t bytes) = 0;
  virtual void Zero(uint64_t address, size_t bytes) = 0;
  // Runs the step's kernel on Workspace::arguments.
  virtual void Launch(const Step& step, int64_t tasks) = 0;

  // Argument::Kind::kFault with index 0, and with index 1: a text to assert on a fault, or 0.
  virtual uint64_t fault_address() = 0;
  virtual uint64_t assertion_address() { return 0; }
  // For one run of a repeat with a limit. It has no word if the host can just read the limit.
  virtual ExitSignal NewExitSignal() { return {}; }
  // Stands for an empty tensor, whose own pointer may be null.
  virtual uint64_t spare_address() = 0;
};

// Finds the scratch, stages the tensors that need it, and runs the steps.
void RunPlan(const CheckedLaunch& launch, Queue& queue);

// The message for a fault word that is not 0.
const std::string& FaultMessage(const std::vector<std::string>& faults, uint32_t word);

}  // namespace kiln
