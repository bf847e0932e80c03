file(GLOB sources CONFIGURE_DEPENDS machine/*.cc)
add_library(kiln_simulator STATIC ${sources})
target_include_directories(kiln_simulator PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(kiln_simulator PUBLIC kiln::codegen kiln::runtime)
# Registers are bytes that each instruction views as its own type.
target_compile_options(kiln_simulator PRIVATE -fno-strict-aliasing -fno-math-errno)

kiln_test(simulator kiln_simulator)

if(KILN_BUILD_PYTHON)
  find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
  nanobind_add_module(_kiln_simulator STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOSTRIP
    NB_DOMAIN kiln_simulator python/module.cc ${PROJECT_SOURCE_DIR}/src/kiln/cli/example_layout.cc)
  target_link_libraries(_kiln_simulator PRIVATE kiln_simulator)
  set_target_properties(_kiln_simulator PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)
endif()
