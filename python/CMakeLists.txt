find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(refold_python NB_SUPPRESS_WARNINGS src/fx_bindings.cpp src/fx_program.cpp src/module.cpp)
file(GLOB tracing_sources CONFIGURE_DEPENDS src/tracing/*.cpp)
target_sources(refold_python PRIVATE ${tracing_sources})
# nanobind would take the system's robin_map, which is older than it needs.
target_include_directories(nanobind-static BEFORE PRIVATE ${NB_DIR}/ext/robin_map/include)
refold_set_options(refold_python)
set_target_properties(refold_python PROPERTIES OUTPUT_NAME _core)
target_link_libraries(refold_python PRIVATE refold_tools)
install(TARGETS refold_python LIBRARY DESTINATION refold COMPONENT python EXCLUDE_FROM_ALL)
