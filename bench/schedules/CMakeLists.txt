find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

add_executable(schedules_bench main.cc trials.cc timer.cc)
target_include_directories(schedules_bench SYSTEM PRIVATE ${NVRTC_INCLUDE_DIR})
target_link_libraries(schedules_bench PRIVATE
  kiln::jit kiln::runtime CLI11::CLI11 nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
