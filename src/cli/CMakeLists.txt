file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(opsmith_cli ${sources})
target_compile_definitions(opsmith_cli PRIVATE OPSMITH_VERSION="${PROJECT_VERSION}")
target_link_libraries(opsmith_cli PRIVATE
  opsmith_build opsmith_check opsmith_exec opsmith_explain opsmith_runtime opsmith_wheel opsmith_static_runtime)
set_target_properties(opsmith_cli PROPERTIES OUTPUT_NAME opsmith RUNTIME_OUTPUT_DIRECTORY "${OPSMITH_PACKAGE_DIR}/bin")
