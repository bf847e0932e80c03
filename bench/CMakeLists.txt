add_subdirectory(service)
add_subdirectory(schedules)

add_executable(launch_bench launch.c)
target_link_libraries(launch_bench PRIVATE kiln::c)
add_dependencies(launch_bench kiln)
