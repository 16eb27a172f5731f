refold_add_library(logging)
# An exception must not cross from one C++ runtime to another, and spdlog throws.
if(REFOLD_STATIC_RUNTIME)
  set(spdlog spdlog::spdlog_header_only)
else()
  set(spdlog spdlog::spdlog)
endif()
target_link_libraries(refold_logging
  PUBLIC fmt::fmt Threads::Threads
  PRIVATE ${spdlog} $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> PkgConfig::refold_libmd)
