if(NOT KILN_BUILD_PYTHON)
  return()
endif()

foreach(driver old_driver too_old_driver)
  add_library(${driver} MODULE fake_driver.c)
  set_target_properties(${driver} PROPERTIES
    C_VISIBILITY_PRESET default OUTPUT_NAME cuda SUFFIX .so.1
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${driver})
endforeach()
target_compile_definitions(too_old_driver PRIVATE TOO_OLD)
add_library(fake_nvrtc MODULE fake_nvrtc.c)
set_target_properties(fake_nvrtc PROPERTIES
  C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter)
# Tests of PyTorch, JAX or a GPU are skipped where those are missing.
add_test(NAME python COMMAND Python::Interpreter -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(python PROPERTIES ENVIRONMENT
  "PYTHONPATH=${PROJECT_BINARY_DIR}/python;FAKE_DRIVERS=${CMAKE_CURRENT_BINARY_DIR}")
