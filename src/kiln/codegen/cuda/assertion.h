#pragma once

#include <string_view>

namespace kiln::cuda {

// The text of an ir::Opcode::kAssembly that ends the context with a device-side assertion. Its
// operands are the addresses of the fault word and of the message.
inline constexpr std::string_view kAssert = "assert";

// The first thread to claim the u32 after the fault word prints the message. A call that never
// returns costs its caller no registers.
inline constexpr std::string_view kAssertFunction = R"(
extern "C" __device__ __attribute__((noreturn)) void __assertfail(
    const char* message, const char* file, u32 line, const char* function, unsigned long size);
static __device__ __noinline__ __attribute__((noreturn)) void fail_assertion(u64 word, u64 text) {
  u32 claimed;
  asm volatile("fence.acq_rel.sys; atom.global.exch.b32 %0, [%1 + 4], 1;"
               : "=r"(claimed) : "l"(word) : "memory");
  if (claimed) asm volatile("exit;");
  __assertfail((const char*)text, "kiln", 0, "kernel", 1);
}
)";

}  // namespace kiln::cuda
