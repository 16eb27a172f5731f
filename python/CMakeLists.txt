find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(refold_python STABLE_ABI NB_DOMAIN refold NB_SUPPRESS_WARNINGS
  src/fx_bindings.cpp src/fx_folding.cpp src/fx_program.cpp src/module.cpp)
file(GLOB stage_sources CONFIGURE_DEPENDS src/compiling/*.cpp src/state/*.cpp src/tracing/*.cpp)
target_sources(refold_python PRIVATE ${stage_sources})
target_include_directories(refold_python PRIVATE src)
# nanobind would take the system's robin_map, which is older than it needs.
get_target_property(nanobind_library refold_python LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX ^nanobind)
target_include_directories(${nanobind_library} BEFORE PRIVATE ${NB_DIR}/ext/robin_map/include)
target_compile_definitions(refold_python PRIVATE REFOLD_VERSION="${PROJECT_VERSION}")
refold_set_options(refold_python)
refold_compile_by_folder(refold_python)
# nanobind optimises for size, and each compiled call waits for these.
set_source_files_properties(src/state/guards.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CONFIG:Release>:-O2;-fno-plt>")
set_target_properties(refold_python PROPERTIES OUTPUT_NAME _core)
target_link_libraries(refold_python PRIVATE refold_tools tsl::robin_map ${CMAKE_DL_LIBS})
# PyTorch has its own fmt and C++ runtime, whose symbols must not meet ours.
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit_*; local: *; };\n")
target_link_options(refold_python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map
  $<$<BOOL:${REFOLD_STATIC_RUNTIME}>:-static-libstdc++>)
install(TARGETS refold_python LIBRARY DESTINATION refold COMPONENT python EXCLUDE_FROM_ALL)
