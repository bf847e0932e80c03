# Defines kiln::client, the C++ SDK, and kiln::c, the runtime's C API.
# find_package(kiln COMPONENTS c) spares the C++ SDK's dependencies.
include(CMakeFindDependencyMacro)

find_dependency(dlpack CONFIG)
include(${CMAKE_CURRENT_LIST_DIR}/kiln-c-targets.cmake)
if(kiln_FIND_COMPONENTS STREQUAL "c")
  return()
endif()

find_dependency(OpenMP COMPONENTS CXX)
find_dependency(OpenSSL 3)
find_dependency(Threads)
find_dependency(Protobuf CONFIG)
find_dependency(gRPC CONFIG)
find_dependency(hiredis CONFIG)
find_dependency(spdlog CONFIG)
include(${CMAKE_CURRENT_LIST_DIR}/kiln-targets.cmake)
