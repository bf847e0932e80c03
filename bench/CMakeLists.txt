add_subdirectory(service)
add_subdirectory(schedules)

add_executable(launch_bench launch.cc)
target_link_libraries(launch_bench PRIVATE kiln::client)
