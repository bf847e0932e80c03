find_path(NVRTC_INCLUDE_DIR nvrtc.h
  HINTS ENV CONDA_PREFIX ENV CUDA_HOME ${CUDAToolkit_ROOT}
  PATHS /usr/local/cuda
  PATH_SUFFIXES targets/x86_64-linux/include targets/sbsa-linux/include include
  REQUIRED)
get_target_property(llvm_version kiln_llvm KILN_LLVM_VERSION)

kiln_library(toolchain PUBLIC kiln::base PRIVATE ${CMAKE_DL_LIBS})
target_include_directories(kiln_toolchain SYSTEM PRIVATE ${NVRTC_INCLUDE_DIR})
target_compile_definitions(kiln_toolchain PRIVATE KILN_LLVM_VERSION="${llvm_version}")

# Everything that shapes an artifact. A change to any of it makes every cache key new.
set(root ${PROJECT_SOURCE_DIR}/src/kiln)
file(GLOB_RECURSE shaping RELATIVE ${root} CONFIGURE_DEPENDS
  ${root}/base/* ${root}/graph/* ${root}/codegen/* ${root}/jit/* ${root}/runtime/artifact*
  ${root}/runtime/plan.h)
list(FILTER shaping INCLUDE REGEX "\\.(h|cc|fbs|inc)$")
list(JOIN shaping "\n" listing)
file(CONFIGURE OUTPUT build_id.txt CONTENT "${listing}\n")
list(TRANSFORM shaping PREPEND ${root}/)
add_custom_command(
  OUTPUT build_id.cc
  COMMAND ${CMAKE_COMMAND} -DROOT=${root} -DLIST=build_id.txt -DOUTPUT=build_id.cc
          -P ${CMAKE_CURRENT_SOURCE_DIR}/BuildId.cmake
  DEPENDS ${shaping} BuildId.cmake ${CMAKE_CURRENT_BINARY_DIR}/build_id.txt)
target_sources(kiln_toolchain PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/build_id.cc)
