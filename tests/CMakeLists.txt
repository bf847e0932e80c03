find_package(Catch2 3 CONFIG REQUIRED)

# kiln_test(NAME deps...)
# Makes one Catch2 program, and one CTest test, from the sources in the calling folder.
function(kiln_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cc)
  add_executable(${name}_test ${sources})
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${name}_test PRIVATE -O0 -U_FORTIFY_SOURCE)  # It halves the build time.
  target_link_libraries(${name}_test PRIVATE Catch2::Catch2WithMain ${ARGN})
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name}_test)
  # Catch2 exits with 4 when every case was skipped.
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 4)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
