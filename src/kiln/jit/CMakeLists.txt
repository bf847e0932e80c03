add_subdirectory(toolchain)

find_package(Threads REQUIRED)
kiln_library(jit
  PUBLIC kiln::codegen kiln::toolchain
  PRIVATE kiln::codegen_host kiln::runtime kiln_llvm Threads::Threads
  EXCLUDE "/jit/toolchain/")
