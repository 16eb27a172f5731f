# What `cmake --install` gives: the binaries, the headers and a package for find_package(refold).
include(CMakePackageConfigHelpers)

foreach(folder IN LISTS refold_library_folders)
  install(TARGETS refold_${folder} EXPORT refold-targets)
  install(DIRECTORY ${folder}/include/ TYPE INCLUDE)
endforeach()
install(TARGETS refold EXPORT refold-targets)

foreach(program refold_cli refold_bench)
  if(TARGET ${program})
    install(TARGETS ${program})
  endif()
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/refold)
install(EXPORT refold-targets NAMESPACE refold:: DESTINATION ${package_folder})
configure_package_config_file(cmake/refold-config.cmake.in refold-config.cmake
  INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(refold-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/refold-config.cmake
              ${PROJECT_BINARY_DIR}/refold-config-version.cmake
        DESTINATION ${package_folder})
