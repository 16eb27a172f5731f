refold_add_library(graph)
target_link_libraries(refold_graph
  PUBLIC refold_cache
  PRIVATE $<BUILD_INTERFACE:tsl::robin_map> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
          simdjson::simdjson PkgConfig::refold_libzip PkgConfig::refold_xxhash)
