# What `cmake --install` gives to find_package(blockscale).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/blockscale")
install(
  TARGETS blockscale
  EXPORT blockscale
  ARCHIVE COMPONENT cpp
  INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/blockscale TYPE INCLUDE COMPONENT cpp)
install(EXPORT blockscale NAMESPACE blockscale:: FILE blockscale-targets.cmake
        DESTINATION "${package_folder}" COMPONENT cpp)

set(config "${PROJECT_BINARY_DIR}/blockscale-config")
configure_file(cmake/blockscale-config.cmake.in "${config}.cmake" @ONLY)
write_basic_package_version_file("${config}-version.cmake" COMPATIBILITY AnyNewerVersion)
install(FILES "${config}.cmake" "${config}-version.cmake" DESTINATION "${package_folder}"
        COMPONENT cpp)
