cmake_minimum_required(VERSION 3.25)
project(refold VERSION 0.3.0 LANGUAGES CXX)

option(REFOLD_BUILD_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(REFOLD_BUILD_TOOLS "Build the refold command" ${PROJECT_IS_TOP_LEVEL})
option(REFOLD_INSTALL "Generate the install rules" ${PROJECT_IS_TOP_LEVEL})
option(REFOLD_BUILD_PYTHON "Build the Python extension" OFF)
option(REFOLD_STATIC_RUNTIME "Link the C++ runtime into the Python extension, as a wheel needs" OFF)
option(REFOLD_FUZZ "Link the fuzz targets with libFuzzer" OFF)
option(REFOLD_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/dependencies.cmake)
include(cmake/targets.cmake)

set(refold_library_folders logging core cache graph)
foreach(folder IN LISTS refold_library_folders)
  add_subdirectory(${folder})
endforeach()

add_library(refold INTERFACE)
add_library(refold::refold ALIAS refold)
target_link_libraries(refold INTERFACE refold_graph)

if(REFOLD_BUILD_TOOLS OR REFOLD_BUILD_TESTS OR REFOLD_BUILD_PYTHON)
  add_subdirectory(tools)
endif()

if(REFOLD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(fuzz)
  add_subdirectory(examples)
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()

if(REFOLD_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(REFOLD_INSTALL)
  include(cmake/install.cmake)
endif()
