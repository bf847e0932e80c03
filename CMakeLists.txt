cmake_minimum_required(VERSION 3.25)
project(kiln VERSION 0.1.0 LANGUAGES C CXX)

option(KILN_BUILD_COMPILER "Build the kiln program, which needs LLVM and NVRTC; else only the SDK" ON)
option(KILN_BUILD_PYTHON "Build the Python package" ON)
option(KILN_BUILD_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(KILN_BUILD_FUZZERS "Build only the readers and their libFuzzer program (needs Clang)" OFF)
set(KILN_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as thread")
# The rest is built as usual, so that ccache has it from the default build.
set(KILN_SANITIZED_FOLDERS base cache rpc client worker server cli CACHE STRING
  "The folders of src/kiln that KILN_SANITIZE applies to")

include(cmake/Settings.cmake)
include(cmake/Library.cmake)
include(cmake/Sanitize.cmake)

# Each folder may use only those before it.
set(folders base agent runtime graph proto)
if(KILN_BUILD_FUZZERS)
  add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
  add_compile_definitions(${KILN_SANITIZER_DEFINITIONS})
else()
  list(APPEND folders cache rpc client)
endif()
if(KILN_BUILD_COMPILER)
  list(APPEND folders codegen jit worker server cli)
endif()
foreach(folder IN LISTS folders)
  if(folder IN_LIST KILN_SANITIZED_FOLDERS)
    kiln_sanitized_subdirectory(src/kiln/${folder})
  else()
    add_subdirectory(src/kiln/${folder})
  endif()
endforeach()

if(KILN_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(KILN_BUILD_FUZZERS)
  add_subdirectory(tests/fuzz)
  return()
endif()

include(cmake/Install.cmake)

if(KILN_BUILD_TESTS AND KILN_BUILD_COMPILER)
  enable_testing()
  kiln_sanitized_subdirectory(tests)
  add_subdirectory(bench)
endif()
