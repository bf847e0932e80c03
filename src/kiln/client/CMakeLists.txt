find_package(spdlog CONFIG REQUIRED)

kiln_library(client PUBLIC kiln::graph kiln::runtime PRIVATE kiln::pipeline kiln::rpc spdlog::spdlog)
