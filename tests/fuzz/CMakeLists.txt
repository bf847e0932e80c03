if(NOT KILN_BUILD_FUZZERS)
  return()
endif()

add_executable(kiln_fuzz fuzz.cc seeds.cc)
target_include_directories(kiln_fuzz PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(kiln_fuzz PRIVATE kiln::proto kiln::runtime)
target_link_options(kiln_fuzz PRIVATE -fsanitize=fuzzer)
configure_file(run.sh ${PROJECT_BINARY_DIR}/run.sh COPYONLY)
