cmake_minimum_required(VERSION 3.25)
project(kiln VERSION 0.1.0 LANGUAGES C CXX)

option(KILN_BUILD_PYTHON "Build the Python package" ON)
option(KILN_BUILD_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})

include(cmake/Settings.cmake)
include(cmake/Library.cmake)

# Each folder may use only those before it.
foreach(folder IN ITEMS base runtime graph proto codegen jit cache worker rpc server client cli)
  if(EXISTS ${PROJECT_SOURCE_DIR}/src/kiln/${folder}/CMakeLists.txt)
    add_subdirectory(src/kiln/${folder})
  endif()
endforeach()

if(KILN_BUILD_PYTHON AND EXISTS ${PROJECT_SOURCE_DIR}/python/CMakeLists.txt)
  add_subdirectory(python)
endif()

if(KILN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
