if(NOT KILN_BUILD_PYTHON)
  return()
endif()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter)
# Tests of PyTorch, JAX or a GPU are skipped where those are missing.
add_test(NAME python COMMAND Python::Interpreter -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(python PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
