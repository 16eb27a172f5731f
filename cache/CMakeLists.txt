refold_add_library(cache)
target_link_libraries(refold_cache
  PUBLIC refold_core
  PRIVATE $<BUILD_INTERFACE:tsl::robin_map> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
          PkgConfig::refold_xxhash)
