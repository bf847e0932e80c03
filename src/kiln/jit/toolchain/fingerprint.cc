#include "kiln/jit/toolchain/fingerprint.h"

#include "kiln/base/format.h"
#include "kiln/jit/toolchain/nvrtc.h"

namespace kiln {

std::string_view LlvmVersion() { return KILN_LLVM_VERSION; }

std::string Fingerprint(Target::Kind kind) {
  // GCC orders a call's arguments otherwise on Arm, so kiln emits instructions in another order.
  const std::string host =
      Format("kiln-{}/llvm-{}{}", BuildId(), LlvmVersion(), Target::Host().is_arm() ? "-arm" : "");
  return kind == Target::Kind::kCuda ? Format("{}/nvrtc-{}", host, NvrtcVersion()) : host;
}

}  // namespace kiln
