refold_add_library(logging)
target_link_libraries(refold_logging
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE spdlog::spdlog $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> PkgConfig::refold_libmd)
