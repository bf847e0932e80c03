#include "kiln/jit/toolchain/fingerprint.h"

#include "kiln/base/format.h"
#include "kiln/jit/toolchain/nvrtc.h"

namespace kiln {

std::string_view LlvmVersion() { return KILN_LLVM_VERSION; }

std::string Fingerprint(Target::Kind kind) {
  const std::string host = Format("kiln-{}/llvm-{}", BuildId(), LlvmVersion());
  return kind == Target::Kind::kCuda ? Format("{}/nvrtc-{}", host, NvrtcVersion()) : host;
}

}  // namespace kiln
