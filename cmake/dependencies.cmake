# The libraries that refold is built with. Those that it links are also in refold-config.cmake.in.
find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(tsl-robin-map REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(simdjson REQUIRED)
find_package(nlohmann_json REQUIRED)

find_package(PkgConfig REQUIRED)
pkg_check_modules(refold_libzip REQUIRED IMPORTED_TARGET libzip)
pkg_check_modules(refold_xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(refold_libmd REQUIRED IMPORTED_TARGET libmd)
