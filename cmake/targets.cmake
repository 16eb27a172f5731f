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
  # clang gives this one for std::stable_sort in libstdc++ 12.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)
endfunction()

# The library of the current folder: all of src/, with include/ as its public headers.
function(refold_add_library folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
  add_library(refold_${folder} STATIC ${sources})
  refold_set_options(refold_${folder})
  target_include_directories(refold_${folder}
    PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
    PRIVATE src)
endfunction()

# An executable in the build's bin/.
function(refold_add_program target)
  add_executable(${target} ${ARGN})
  refold_set_options(${target})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()
