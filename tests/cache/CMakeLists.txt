add_executable(fake_worker fake_worker/main.cc)
target_link_libraries(fake_worker PRIVATE kiln::base)
set_target_properties(fake_worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

kiln_test(cache kiln::cache)
add_dependencies(cache_test fake_worker)
target_compile_definitions(cache_test PRIVATE FAKE_WORKER="$<TARGET_FILE:fake_worker>")
