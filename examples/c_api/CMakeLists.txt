cmake_minimum_required(VERSION 3.25)
project(c_api LANGUAGES C)

find_package(kiln CONFIG REQUIRED)
add_executable(row_norms row_norms.c)
target_link_libraries(row_norms PRIVATE kiln::c)
