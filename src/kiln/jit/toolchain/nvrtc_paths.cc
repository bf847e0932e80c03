#include "kiln/jit/toolchain/nvrtc_paths.h"

#include <filesystem>
#include <sstream>

#include "kiln/base/setting.h"

namespace kiln {

namespace fs = std::filesystem;

// What was installed with kiln comes before what the machine has, since it suits the framework's
// driver. Within each, 12 comes first, since what 13 makes needs driver 580.
std::vector<std::string> NvrtcPaths() {
  std::error_code ignored;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  std::vector<fs::path> folders{prefix / "lib"};
  const auto add_wheels = [&](const fs::path& nvidia) {
    folders.insert(folders.end(), {nvidia / "cuda_nvrtc/lib", nvidia / "cu13/lib"});
  };

  // In a wheel the program is site-packages/kiln/bin/kiln, and NVIDIA's wheels are its neighbours.
  const fs::path packages = prefix.parent_path();
  add_wheels(packages / "nvidia");
  std::istringstream others(Environment("KILN_NVIDIA_WHEELS").value_or(""));
  for (std::string nvidia; std::getline(others, nvidia, ':');) {
    if (!nvidia.empty()) add_wheels(nvidia);
  }
  // Conda's is in lib, above python3.N/site-packages.
  if (packages.filename() == "site-packages")
    folders.push_back(packages.parent_path().parent_path());

  const std::vector<std::string> names{"libnvrtc.so.12", "libnvrtc.so.13"};
  std::vector<std::string> paths;
  for (const std::string& name : names) {
    for (const fs::path& folder : folders) paths.push_back(folder / name);
  }
  paths.insert(paths.end(), names.begin(), names.end());
  return paths;
}

}  // namespace kiln
