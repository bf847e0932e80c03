add_executable(service_bench load.cc)
target_link_libraries(service_bench PRIVATE kiln::client kiln::rpc kiln::cache)
