find_package(Python 3.12 REQUIRED COMPONENTS Interpreter)

add_library(die_mid_write MODULE die_mid_write.c)
set_target_properties(die_mid_write PROPERTIES C_VISIBILITY_PRESET default)

add_test(NAME cluster
  COMMAND Python::Interpreter -m pytest -q -p no:cacheprovider tests/cluster
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
# Its deadlines are the product's own, so it must not compete for the cores.
set_tests_properties(cluster PROPERTIES RUN_SERIAL ON ENVIRONMENT BUILD_DIR=${PROJECT_BINARY_DIR})
