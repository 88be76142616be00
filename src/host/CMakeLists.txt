# It has no version suffix, because a wheel cannot hold the links that go with one.
add_library(opsmith_host SHARED engine.cpp host.cpp)
target_link_libraries(opsmith_host PRIVATE opsmith_build opsmith_engine opsmith_static_runtime)
target_compile_features(opsmith_host INTERFACE cxx_std_17)
set_target_properties(opsmith_host PROPERTIES OUTPUT_NAME opsmith EXPORT_NAME opsmith)
put_target_in(opsmith_host "${OPSMITH_PACKAGE_DIR}/lib")
if(WIN32)
  target_compile_definitions(opsmith_host PRIVATE OPSMITH_BUILDING_HOST)
else()
  # Hidden visibility does not cover the standard library's templates.
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: opsmith_*; local: *; };\n")
  target_link_options(opsmith_host PRIVATE "-Wl,--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map")
endif()
