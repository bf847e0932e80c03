find_package(Python 3.12 REQUIRED COMPONENTS Interpreter)

add_library(die_mid_write MODULE die_mid_write.c)
set_target_properties(die_mid_write PROPERTIES C_VISIBILITY_PRESET default)

function(kiln_cluster_test name path)
  add_test(NAME ${name}
    COMMAND Python::Interpreter -m pytest -q -p no:cacheprovider ${path}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT BUILD_DIR=${PROJECT_BINARY_DIR})
endfunction()

if(KILN_SANITIZE)
  # These mostly wait, and their times are not checked, so the files run side by side.
  file(GLOB files CONFIGURE_DEPENDS test_*.py)
  foreach(file IN LISTS files)
    cmake_path(GET file STEM stem)
    kiln_cluster_test(cluster_${stem} ${file})
  endforeach()
  set_tests_properties(cluster_test_chaos PROPERTIES RUN_SERIAL ON)
else()
  kiln_cluster_test(cluster tests/cluster)
  # Its deadlines are the product's own, so it must not compete for the cores.
  set_tests_properties(cluster PROPERTIES RUN_SERIAL ON)
endif()
