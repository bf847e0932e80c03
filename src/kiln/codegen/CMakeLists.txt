# Only the host emitter sees LLVM, so it is a library of its own.
add_subdirectory(host)

kiln_library(codegen PUBLIC kiln::base kiln::graph kiln::runtime EXCLUDE "/codegen/host/")
