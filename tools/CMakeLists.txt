find_package(CLI11 REQUIRED)

refold_add_library(tools)
target_compile_definitions(refold_tools PRIVATE REFOLD_VERSION="${PROJECT_VERSION}")
target_link_libraries(refold_tools PUBLIC refold_graph PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)

refold_add_program(refold_cli main.cpp)
set_target_properties(refold_cli PROPERTIES OUTPUT_NAME refold)
target_link_libraries(refold_cli PRIVATE refold_tools)
