if(NOT KILN_BUILD_PYTHON)
  return()
endif()

# The release's sources are not to be changed, so they are kept from clang-tidy.
function(released_program name source)
  add_executable(${name} db674ce/${source})
  target_compile_options(${name} PRIVATE -O0 -U_FORTIFY_SOURCE)
  target_link_libraries(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES
    EXPORT_COMPILE_COMMANDS OFF RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

released_program(released_rms_norm examples/cpp_sdk/rms_norm.cc kiln::client)
released_program(released_manual manual/builders.cc kiln::graph)
# With the release's header, as a program that was built then and meets this library.
released_program(released_launch examples/bare_client/launch.c kiln::c)
target_include_directories(released_launch BEFORE PRIVATE db674ce/include)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter)
add_test(NAME compatibility
  COMMAND Python::Interpreter -m pytest -q -p no:cacheprovider
          test_released_programs.py test_stored_files.py
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(compatibility PROPERTIES ENVIRONMENT
  "PYTHONPATH=${PROJECT_BINARY_DIR}/python;RELEASED_PROGRAMS=${CMAKE_CURRENT_BINARY_DIR}")
