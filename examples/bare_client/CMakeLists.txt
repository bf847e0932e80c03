cmake_minimum_required(VERSION 3.25)
project(bare_client LANGUAGES C)

find_package(kiln CONFIG REQUIRED COMPONENTS c)
add_executable(launch launch.c)
target_link_libraries(launch PRIVATE kiln::c)
