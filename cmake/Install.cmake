# The library, its headers and the files for find_package(fusewright). In a wheel they lie inside the package.
include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(namelink NAMELINK_SKIP) # a wheel cannot hold a symbolic link
endif()
install(TARGETS fusewright EXPORT fusewright LIBRARY DESTINATION lib ${namelink})
install(DIRECTORY include/fusewright DESTINATION include)
install(EXPORT fusewright NAMESPACE fusewright:: FILE fusewrightConfig.cmake DESTINATION lib/cmake/fusewright)
write_basic_package_version_file(fusewrightConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/fusewrightConfigVersion.cmake DESTINATION lib/cmake/fusewright)
