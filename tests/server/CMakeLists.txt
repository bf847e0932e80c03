kiln_test(server kiln::server kiln::proto)
add_dependencies(server_test fake_worker)
target_compile_definitions(server_test PRIVATE FAKE_WORKER="$<TARGET_FILE:fake_worker>")
