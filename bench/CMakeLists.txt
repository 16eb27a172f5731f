find_package(benchmark REQUIRED)

refold_add_program(refold_bench main.cpp calls.cpp folding.cpp guards.cpp models.cpp parallel.cpp
  synthetic.cpp ${PROJECT_SOURCE_DIR}/tests/cache/allocation_counter.cpp)
target_include_directories(refold_bench PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/graph/src)
target_link_libraries(refold_bench PRIVATE refold benchmark::benchmark tsl::robin_map simdjson::simdjson)

refold_add_program(refold_hit_loop hit_loop.cpp)
target_link_libraries(refold_hit_loop PRIVATE refold)
