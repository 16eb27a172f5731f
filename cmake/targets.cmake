include(GNUInstallDirs)

# The language level and warnings that every target of ours is built with.
function(refold_set_options target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
    -fno-semantic-interposition $<$<BOOL:${REFOLD_WERROR}>:-Werror>)
  # g++ 12 gives these for correct uses of std::optional and std::string.
  target_compile_options(${target} PRIVATE
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-restrict>)
  # And this one for a private type in a source that a unit includes.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  # clang gives this one for std::stable_sort in libstdc++ 12.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)
endfunction()

# Compiles the sources of each folder as one unit. Alone, a source spends most of its time on library
# headers and their templates. A CMAKE_UNITY_BUILD that is given, on or off, decides instead.
function(refold_compile_by_folder target)
  if(DEFINED CMAKE_UNITY_BUILD)
    return()
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source OUTPUT_VARIABLE path)
    cmake_path(GET path PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name})
  endforeach()
endfunction()

# The library of the current folder: all of src/, with include/ as its public headers. Those in
# internal/ are for refold's later layers, and are not installed.
function(refold_add_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
  add_library(refold_${folder} STATIC ${sources})
  refold_set_options(refold_${folder})
  refold_compile_by_folder(refold_${folder})
  target_include_directories(refold_${folder}
    PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
           $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/internal>
           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
    PRIVATE src)
endfunction()

# An executable in the build's bin/.
function(refold_add_program target)
  add_executable(${target} ${ARGN})
  refold_set_options(${target})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()
