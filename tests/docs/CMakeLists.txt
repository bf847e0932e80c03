if(NOT KILN_BUILD_PYTHON)
  return()
endif()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter)
# What needs PyTorch or JAX is skipped where they are missing.
add_test(NAME docs
  COMMAND Python::Interpreter -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(docs PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
