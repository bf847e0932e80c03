find_package(nlohmann_json CONFIG REQUIRED)

kiln_test(graph kiln::graph kiln::proto nlohmann_json::nlohmann_json)
target_compile_definitions(graph_test PRIVATE KILN_DOCS="${PROJECT_SOURCE_DIR}/docs")
