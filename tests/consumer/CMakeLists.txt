cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

if(REFOLD_SOURCE)
  add_subdirectory(${REFOLD_SOURCE} refold)
else()
  find_package(refold REQUIRED)
endif()

add_executable(consumer trace.cpp)
target_link_libraries(consumer PRIVATE refold::refold)
