find_package(LLVM 22.1 CONFIG REQUIRED GLOBAL)

# Static, and with only these two targets: it starts sooner and is far smaller.
llvm_map_components_to_libnames(llvm_libraries orcjit instcombine scalaropts
  x86codegen x86desc x86info aarch64codegen aarch64desc aarch64info)
add_library(kiln_llvm INTERFACE)
target_include_directories(kiln_llvm SYSTEM INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(kiln_llvm INTERFACE ${llvm_libraries})
set_target_properties(kiln_llvm PROPERTIES KILN_LLVM_VERSION ${LLVM_PACKAGE_VERSION})

kiln_library(codegen_host PUBLIC kiln::codegen PRIVATE kiln_llvm)
