cmake_minimum_required(VERSION 3.25)
project(toy CXX)

if(REFOLD_SOURCE)
  add_subdirectory(${REFOLD_SOURCE} refold)
else()
  find_package(refold REQUIRED)
endif()

add_executable(toy tutorial.cpp)
target_link_libraries(toy PRIVATE refold::refold)
