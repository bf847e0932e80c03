find_package(dlpack CONFIG REQUIRED)
find_package(flatbuffers CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
# Only the header: the driver is loaded at run time.
find_path(KILN_CUDA_INCLUDE_DIR cuda.h
  HINTS ENV CONDA_PREFIX ENV PREFIX ENV CUDA_HOME /usr/local/cuda
  PATH_SUFFIXES targets/x86_64-linux/include targets/sbsa-linux/include include
  NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH REQUIRED)

# kiln.h includes this header, so it is installed with it.
get_target_property(dlpack_folder dlpack::dlpack INTERFACE_INCLUDE_DIRECTORIES)
configure_file(${dlpack_folder}/dlpack/dlpack.h ${PROJECT_BINARY_DIR}/include/dlpack/dlpack.h COPYONLY)

kiln_library(runtime
  PUBLIC kiln::base dlpack::dlpack
  PRIVATE kiln::agent OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS} m)

add_custom_command(
  OUTPUT artifact_generated.h
  COMMAND flatbuffers::flatc --cpp --scoped-enums ${CMAKE_CURRENT_SOURCE_DIR}/artifact.fbs
  DEPENDS artifact.fbs)
target_sources(kiln_runtime PRIVATE artifact_generated.h)
target_include_directories(kiln_runtime SYSTEM PRIVATE
  ${CMAKE_CURRENT_BINARY_DIR}
  ${KILN_CUDA_INCLUDE_DIR}
  $<TARGET_PROPERTY:flatbuffers::flatbuffers,INTERFACE_INCLUDE_DIRECTORIES>)

# libkiln.so is the C API alone. It shares no C++ symbol with the program that loads it.
add_library(kiln_c SHARED $<TARGET_OBJECTS:kiln_runtime>)
add_library(kiln::c ALIAS kiln_c)
set_target_properties(kiln_c PROPERTIES OUTPUT_NAME kiln EXPORT_NAME c SOVERSION 0)
target_include_directories(kiln_c INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
target_link_libraries(kiln_c PUBLIC $<BUILD_INTERFACE:dlpack::dlpack> PRIVATE kiln::runtime)
target_link_options(kiln_c PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
