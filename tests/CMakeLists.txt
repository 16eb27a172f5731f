find_package(GTest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

# One executable for each folder, linked against that folder's library alone.
foreach(folder logging core cache graph tools)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  set(target ${folder}_tests)
  add_executable(${target} ${sources})
  refold_set_options(${target})
  # Optimising test code costs more time to build than it saves in running, and so does reading
  # GoogleTest's headers once for each file.
  target_compile_options(${target} PRIVATE -O0)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${target} PRIVATE . ${PROJECT_SOURCE_DIR}/${folder}/src)
  target_link_libraries(${target} PRIVATE refold_${folder} GTest::gmock_main)
  add_test(NAME ${target} COMMAND ${target} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
endforeach()

add_custom_target(threaded_tests DEPENDS logging_tests cache_tests)
set_tests_properties(logging_tests cache_tests PROPERTIES LABELS threads)

# Programs that were written against earlier releases. Each gets a copy of its files, since it would
# add to a profile that it could not use.
function(refold_add_release_test name folder archive)
  add_executable(${name} ${folder}/front_end.cpp)
  refold_set_options(${name})
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE refold)
  add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${name}_files)
  file(COPY ${folder}/${archive} ${folder}/program.txt ${folder}/profiles DESTINATION ${name}_files)
endfunction()
refold_add_release_test(release_0_1 compatibility folded.pt2)
refold_add_release_test(release_0_2 compatibility/release_0_2 lifted.pt2)

# These use the built programs as a user would.
foreach(module tools/test_command tools/test_files tools/test_exports tools/test_examples
    tools/test_reports compatibility/test_release project/test_dev project/test_docs
    project/test_layering)
  cmake_path(GET module FILENAME name)
  cmake_path(GET module PARENT_PATH folder)
  add_test(NAME ${name} COMMAND Python3::Interpreter -B -m unittest ${name}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/${folder})
  set_tests_properties(${name} PROPERTIES LABELS ${folder} ENVIRONMENT REFOLD_BIN=${PROJECT_BINARY_DIR}/bin)
endforeach()

# Each public header compiles alone.
set(header_checks "")
foreach(folder IN LISTS refold_library_folders)
  file(GLOB_RECURSE headers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/include/*.h)
  foreach(header IN LISTS headers)
    cmake_path(GET header STEM name)
    file(CONFIGURE OUTPUT headers/${folder}_${name}.cpp CONTENT "#include \"${header}\"\n")
    list(APPEND header_checks ${CMAKE_CURRENT_BINARY_DIR}/headers/${folder}_${name}.cpp)
  endforeach()
endforeach()
add_library(public_headers OBJECT EXCLUDE_FROM_ALL ${header_checks})
refold_set_options(public_headers)
target_link_libraries(public_headers PRIVATE refold)

# conformance/test_rules.py compares what this prints with real tensors.
refold_add_program(refold_rule_driver conformance/rule_driver.cpp)
target_compile_options(refold_rule_driver PRIVATE -O1)
target_link_libraries(refold_rule_driver PRIVATE refold_cache nlohmann_json::nlohmann_json)
