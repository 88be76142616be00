add_executable(opsmith_cli arguments.cpp build.cpp cache.cpp main.cpp output.cpp)
target_compile_definitions(opsmith_cli PRIVATE OPSMITH_VERSION="${PROJECT_VERSION}")
target_link_libraries(opsmith_cli PRIVATE opsmith_build opsmith_static_runtime nlohmann_json::nlohmann_json)
set_target_properties(opsmith_cli PROPERTIES OUTPUT_NAME opsmith RUNTIME_OUTPUT_DIRECTORY "${OPSMITH_PACKAGE_DIR}/bin")
