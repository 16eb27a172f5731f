refold_add_library(core)
target_link_libraries(refold_core
  PUBLIC refold_logging
  PRIVATE $<BUILD_INTERFACE:tsl::robin_map> $<BUILD_INTERFACE:Eigen3::Eigen> PkgConfig::refold_xxhash)
