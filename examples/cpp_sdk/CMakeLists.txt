cmake_minimum_required(VERSION 3.25)
project(cpp_sdk LANGUAGES C CXX)

find_package(kiln CONFIG REQUIRED)
add_executable(rms_norm rms_norm.cc)
target_link_libraries(rms_norm PRIVATE kiln::client)
