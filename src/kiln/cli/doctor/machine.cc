#include <fstream>

#include "kiln/base/cpus.h"
#include "kiln/cli/doctor/checks.h"
#include "kiln/jit/toolchain/nvrtc.h"

namespace kiln::cli::doctor {
namespace {

// Arm's kernels name no model.
std::string CpuModel() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return {};
}

std::string Describe(cuda::DriverVersion version) {
  std::string release;
  std::ifstream("/sys/module/nvidia/version") >> release;
  return Format("{}for CUDA {}.{}", release.empty() ? "" : release + ", ", version.major,
                version.minor);
}

}  // namespace

void CheckCpu() {
  const std::string model = CpuModel();
  Checkup::Note("CPU", Format("{}, {} usable{}", Target::Host().ToString(), UsableCpus(),
                              model.empty() ? "" : Format(" ({})", model)));
}

std::optional<UsableGpu> CheckGpus(Checkup& checkup) {
  cuda::DriverVersion driver;
  int count = 0;
  try {
    driver = checkup.Await(cuda::VersionOfDriver);
    count = checkup.Await(cuda::GpuCount);
  } catch (const cuda::NoGpu& absence) {
    Checkup::Note("GPU", Format("none: {}", absence.what()));
    return std::nullopt;
  } catch (const Error& error) {
    checkup.Problem("driver", error.what(),
                    "Update the NVIDIA driver if it is old, and restart the machine if nvidia-smi "
                    "fails too.");
    return std::nullopt;
  }
  Checkup::Note("driver", Describe(driver));

  std::optional<UsableGpu> first;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const bool is_usable = checkup.Check(
        Format("GPU {}", ordinal), "Leave it out of CUDA_VISIBLE_DEVICES, or use the target host.",
        [ordinal] { return cuda::TargetOf(ordinal).ToString(); });
    if (is_usable && ordinal == 0) first = {cuda::TargetOf(0), driver};
  }
  return first;
}

bool CheckNvrtc(Checkup& checkup, bool is_needed) {
  try {
    Checkup::Note("NVRTC", checkup.Await(NvrtcVersion));
    return true;
  } catch (const Error& error) {
    if (is_needed) {
      checkup.Problem("NVRTC", error.what(),
                      "Without it, the GPU needs KILN_SERVER or KILN_BUNDLE to get kernels.");
    } else {
      Checkup::Note("NVRTC", Format("none: {}", error.what()));
    }
    return false;
  }
}

}  // namespace kiln::cli::doctor
