#include <unistd.h>

#include <array>
#include <climits>

#include "kiln/base/format.h"
#include "kiln/client/options.h"

namespace kiln {
namespace {

// From the widest scope to the narrowest: one torchrun job may span several of a scheduler's.
constexpr auto kVariables = std::to_array<const char*>({
    "KILN_JOB",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "FLUX_JOB_ID",
    "PMIX_NAMESPACE",  // MPI.
    "OMPI_MCA_ess_base_jobid",
    "PMI_JOBID",
    "RAY_JOB_ID",
    "JAX_COORDINATOR_ADDRESS",
    "LWS_LEADER_ADDRESS",  // Kubernetes' LeaderWorkerSet.
});

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return name.data();
}

}  // namespace

// Two jobs that get one id only share a build, which harms neither.
std::string JobIdFromEnvironment() {
  for (const char* variable : kVariables) {
    // "none" is torchrun's when it is given no id.
    if (const auto id = Environment(variable); id && *id != "none") return *id;
  }
  // PyTorch's rendezvous, which DeepSpeed and Kubeflow set too.
  if (const auto host = Environment("MASTER_ADDR")) {
    const bool is_local = *host == "localhost" || host->starts_with("127.");
    return Format("{}:{}", is_local ? HostName() : *host, Environment("MASTER_PORT").value_or(""));
  }
  // The pods of an indexed Job in Kubernetes have the host names JOB-INDEX.
  if (Environment("JOB_COMPLETION_INDEX")) {
    const std::string host = Environment("HOSTNAME").value_or(HostName());
    return host.substr(0, host.rfind('-'));
  }
  return {};
}

}  // namespace kiln
