if(NOT KILN_BUILD_PYTHON)
  return()
endif()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter)
foreach(target IN ITEMS host cuda)
  add_test(NAME random_graphs_${target}
    COMMAND Python::Interpreter -m tests.reference --target ${target} --seeds 0:300
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(random_graphs_${target} PROPERTIES
    ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python SKIP_RETURN_CODE 4)
endforeach()

# These once gave wrong results: a reversed lane mask, and a carry after an early exit.
add_test(NAME random_graphs_that_failed
  COMMAND Python::Interpreter -m tests.reference --first-steps
    --seeds 3858,7800,7936,11303,11395,13668,14913,15773,19621
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(random_graphs_that_failed PROPERTIES
  ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)

# The cost model picks few of the candidates at these sizes, so here they are drawn at random.
foreach(target_and_seeds IN ITEMS host,1000:1300 cuda,1000:1100 simulated:sm_90,885:1185)
  string(REPLACE "," ";" fields ${target_and_seeds})
  list(POP_FRONT fields target seeds)
  string(MAKE_C_IDENTIFIER random_schedules_${target} name)
  add_test(NAME ${name}
    COMMAND Python::Interpreter -m tests.reference --target ${target} --seeds ${seeds} --draw-schedules
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python SKIP_RETURN_CODE 4)
endforeach()

# Each generation gets graphs of its own.
foreach(sm_and_seeds IN ITEMS 90,0:200 80,200:250 75,250:300)
  string(REPLACE "," ";" fields ${sm_and_seeds})
  list(POP_FRONT fields sm seeds)
  add_test(NAME random_graphs_simulated_sm_${sm}
    COMMAND Python::Interpreter -m tests.reference --target simulated:sm_${sm} --seeds ${seeds}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(random_graphs_simulated_sm_${sm} PROPERTIES
    ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python)
endforeach()
