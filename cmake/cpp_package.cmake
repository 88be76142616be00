# Lets find_package(opsmith CONFIG) yield opsmith::opsmith. No installed file names the prefix, so it can be moved.
include(CMakePackageConfigHelpers)

set(config_folder opsmith/lib/cmake/opsmith)
install(EXPORT opsmith NAMESPACE opsmith:: FILE opsmithConfig.cmake DESTINATION ${config_folder})
write_basic_package_version_file(opsmithConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/opsmithConfigVersion.cmake" DESTINATION ${config_folder})
