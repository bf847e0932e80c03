#include "kiln/jit/toolchain/nvrtc.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <utility>
#include <vector>

#include "kiln/base/error.h"
#include "kiln/base/setting.h"
#include "kiln/jit/toolchain/nvrtc_paths.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

// That of PyTorch's oldest CUDA builds.
constexpr std::pair kOldestVersion{12, 6};
// Earlier versions have no cache and no random names, and refuse the options that turn them off.
constexpr std::pair kFirstVersionWithCache{12, 9};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name to declare.
#define KILN_NVRTC_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(dlsym(handle, #name))
// NOLINTEND(bugprone-macro-parentheses)

struct Library {
  void* handle;
  KILN_NVRTC_FUNCTION(nvrtcVersion);
  KILN_NVRTC_FUNCTION(nvrtcGetErrorString);
  KILN_NVRTC_FUNCTION(nvrtcGetNumSupportedArchs);
  KILN_NVRTC_FUNCTION(nvrtcGetSupportedArchs);
  KILN_NVRTC_FUNCTION(nvrtcCreateProgram);
  KILN_NVRTC_FUNCTION(nvrtcDestroyProgram);
  KILN_NVRTC_FUNCTION(nvrtcCompileProgram);
  KILN_NVRTC_FUNCTION(nvrtcGetProgramLogSize);
  KILN_NVRTC_FUNCTION(nvrtcGetProgramLog);
  KILN_NVRTC_FUNCTION(nvrtcGetPTXSize);
  KILN_NVRTC_FUNCTION(nvrtcGetPTX);
  KILN_NVRTC_FUNCTION(nvrtcGetCUBINSize);
  KILN_NVRTC_FUNCTION(nvrtcGetCUBIN);

  std::pair<int, int> Version() const {
    std::pair<int, int> version;
    if (nvrtcVersion != nullptr) nvrtcVersion(&version.first, &version.second);
    return version;
  }
};

// NVRTC asks for its second library by name alone, which fails in a folder off the search path
// unless that library is already loaded.
void LoadBuiltinsBeside(const fs::path& library, std::pair<int, int> version) {
  const std::string name = Format("libnvrtc-builtins.so.{}.{}", version.first, version.second);
  dlopen((library.parent_path() / name).c_str(), RTLD_LAZY | RTLD_LOCAL);
}

Library Load() {
  const auto chosen = Environment("KILN_NVRTC");
  std::string cause = chosen ? Format("is not at {}", Quote(*chosen)) : "was not found";
  for (const std::string& candidate : chosen ? std::vector{*chosen} : NvrtcPaths()) {
    void* handle = dlopen(candidate.c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (handle == nullptr) continue;
    const Library library{handle};
    const std::pair version = library.Version();
    if (version >= kOldestVersion) {
      LoadBuiltinsBeside(candidate, version);
      return library;
    }
    cause = Format("is too old ({}.{})", version.first, version.second);
    dlclose(handle);  // Or it would answer to its bare name, and hide a newer one.
  }
  Fail(ErrorCode::kUnavailable,
       "compiling for CUDA needs NVRTC {}.{} or later, which {}: install nvidia-cuda-nvrtc-cu12 "
       "(pip) or cuda-nvrtc (conda), or set KILN_NVRTC to the library's path",
       kOldestVersion.first, kOldestVersion.second, cause);
}

const Library& Nvrtc() {
  static const Library library = Load();
  return library;
}

void Check(nvrtcResult result) {
  if (result == NVRTC_SUCCESS) return;
  Fail(ErrorCode::kInternal, "NVRTC failed: {}", Nvrtc().nvrtcGetErrorString(result));
}

std::string Fetch(nvrtcProgram program, nvrtcResult (*get_size)(nvrtcProgram, size_t*),
                  nvrtcResult (*get)(nvrtcProgram, char*)) {
  size_t size = 0;
  Check(get_size(program, &size));
  std::string bytes(size, '\0');
  Check(get(program, bytes.data()));
  return bytes;
}

bool Knows(int sm) {
  int count = 0;
  Check(Nvrtc().nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  Check(Nvrtc().nvrtcGetSupportedArchs(known.data()));
  return std::ranges::find(known, sm) != known.end();
}

// A GPU runs the code of the first in its family, unless that code is for one GPU alone.
std::string NearestKnown(const std::string& architecture) {
  const int sm = std::stoi(architecture.substr(architecture.find('_') + 1));
  if (Knows(sm)) return architecture;
  const int first = sm / 10 * 10;
  if (!architecture.ends_with('a') && Knows(first)) return Format("sm_{}", first);
  Fail(ErrorCode::kUnavailable,
       "NVRTC {} cannot compile for {}: install one that can, such as nvidia-cuda-nvrtc-cu12 12.9 "
       "(pip), or set KILN_NVRTC to its path",
       NvrtcVersion(), architecture);
}

}  // namespace

std::string NvrtcVersion() {
  const auto [major, minor] = Nvrtc().Version();
  return Format("{}.{}", major, minor);
}

CudaModule CompileWithNvrtc(const std::string& source, const std::string& architecture) {
  const Library& nvrtc = Nvrtc();
  nvrtcProgram program = nullptr;
  Check(nvrtc.nvrtcCreateProgram(&program, source.c_str(), "kiln.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.nvrtcDestroyProgram)> owner(
      &program, nvrtc.nvrtcDestroyProgram);

  const std::string architecture_option = "--gpu-architecture=" + NearestKnown(architecture);
  std::vector<const char*> options{
      architecture_option.c_str(),  "--std=c++17",       "--fmad=false", "--minimal",
      "--modify-stack-limit=false", "--disable-warnings"};
  if (nvrtc.Version() >= kFirstVersionWithCache) {
    options.insert(options.end(), {"--no-cache", "--frandom-seed=1"});
  }
  const int count = static_cast<int>(options.size());
  if (nvrtc.nvrtcCompileProgram(program, count, options.data()) != NVRTC_SUCCESS) {
    const std::string log = Fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog);
    Fail(ErrorCode::kInternal, "NVRTC refused a kernel for {}: {}", architecture,
         log.substr(0, log.find_first_of(std::string_view("\n\0", 2))));
  }
  CudaModule module{.cubin = Fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
                    .ptx = Fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)};
  if (module.ptx.ends_with('\0')) module.ptx.pop_back();
  return module;
}

}  // namespace kiln
