include(CMakePackageConfigHelpers)

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(repliq_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
# The toolkit's libraries are often outside the loader's path.
set_target_properties(repliq PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS repliq EXPORT repliq_targets)
install(TARGETS repliq_cli)
install(PROGRAMS ${PROJECT_SOURCE_DIR}/launch/run.sh TYPE BIN RENAME repliq-run)
install(PROGRAMS ${PROJECT_SOURCE_DIR}/launch/supervise.sh TYPE BIN RENAME repliq-supervise)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/repliq TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/repliq)
install(EXPORT repliq_targets NAMESPACE repliq:: FILE repliqTargets.cmake DESTINATION ${package_dir})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/repliqConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_SOURCE_DIR}/cmake/repliqConfig.cmake
              ${PROJECT_BINARY_DIR}/repliqConfigVersion.cmake
        DESTINATION ${package_dir})
