find_package(GTest REQUIRED)

# One executable for each folder, linked against that folder's library alone.
function(refold_add_tests folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  set(target ${folder}_tests)
  add_executable(${target} ${sources})
  refold_set_options(${target})
  # Optimising test code costs more time to build than it saves in running.
  target_compile_options(${target} PRIVATE -O0)
  target_include_directories(${target} PRIVATE . ${PROJECT_SOURCE_DIR}/${folder}/src)
  target_link_libraries(${target} PRIVATE refold_${folder} GTest::gmock_main)
  add_test(NAME ${target} COMMAND ${target} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
endfunction()

foreach(folder logging core cache graph)
  refold_add_tests(${folder})
endforeach()
