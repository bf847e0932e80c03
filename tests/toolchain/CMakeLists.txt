if(NOT KILN_BUILD_PYTHON)
  return()
endif()

# Each is laid out as in NVIDIA's wheel.
foreach(release IN ITEMS 12.4 12.6 12.8 13.0)
  string(REPLACE "." ";" parts ${release})
  list(POP_FRONT parts major minor)
  add_library(nvrtc_${release} SHARED fake_nvrtc.c)
  target_compile_definitions(nvrtc_${release} PRIVATE MAJOR=${major} MINOR=${minor})
  set_target_properties(nvrtc_${release} PROPERTIES
    C_VISIBILITY_PRESET default OUTPUT_NAME nvrtc SUFFIX .so.${major} LIBRARY_OUTPUT_DIRECTORY
    ${CMAKE_CURRENT_BINARY_DIR}/${release}/nvidia/$<IF:$<EQUAL:${major},12>,cuda_nvrtc,cu13>/lib)
endforeach()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter)
add_test(NAME toolchain COMMAND Python::Interpreter -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(toolchain PROPERTIES ENVIRONMENT
  "PYTHONPATH=${PROJECT_BINARY_DIR}/python;FAKE_NVRTCS=${CMAKE_CURRENT_BINARY_DIR}")
