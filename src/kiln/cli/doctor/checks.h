#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kiln/base/target.h"
#include "kiln/cli/doctor/checkup.h"
#include "kiln/client/options.h"
#include "kiln/runtime/cuda/device.h"

// The checks of `kiln doctor`, in the order in which it makes them.
namespace kiln::cli::doctor {

// Unsets each KILN_ variable whose value kiln would refuse, so that the other checks can go on,
// and returns the refusals. Call it before any thread starts.
std::vector<std::string> DropBadVariables();
// It shows no value: one may be a secret in the wrong place.
void CheckVariables(Checkup& checkup, const std::vector<std::string>& refusals);

void CheckCpu();

struct UsableGpu {
  Target target;
  cuda::DriverVersion driver;
};
// Gives GPU 0, if kiln can use it.
std::optional<UsableGpu> CheckGpus(Checkup& checkup);

// Whether there is one. Its lack is a problem only if it `is_needed`.
bool CheckNvrtc(Checkup& checkup, bool is_needed);

// An empty `python` means the one that was installed with kiln, else the one on PATH.
void CheckPytorch(Checkup& checkup, const std::string& python);

void CheckCache(Checkup& checkup, const StoreOptions& options);
void CheckBundle(Checkup& checkup, const std::string& path);

// Whether any replica is serving.
bool CheckServer(Checkup& checkup, const ClientOptions& options);

// Compiles where `options` says, for the host and for `gpu`, and runs what it gets.
void CheckKernels(Checkup& checkup, const ClientOptions& options,
                  const std::optional<UsableGpu>& gpu);

}  // namespace kiln::cli::doctor
