# What is installed: one folder, which in the pip package holds the Python files too. src/bridge installs the module.
install(TARGETS opsmith_cli RUNTIME DESTINATION opsmith/bin)
install(TARGETS opsmith_host EXPORT opsmith DESTINATION opsmith/lib INCLUDES DESTINATION opsmith/include)

if(SKBUILD_STATE STREQUAL "editable")
  # Ops are read from the checkout and built at first use, so that an edit takes effect at once.
  install(FILES "${OPSMITH_PACKAGE_DIR}/checkout.txt" DESTINATION opsmith)
else()
  install(DIRECTORY include ops DESTINATION opsmith)
  include(cmake/cpp_package.cmake)
  set(OPSMITH_OP_CACHE "${PROJECT_BINARY_DIR}/op_cache" CACHE PATH "Where built ops are kept from one install to the next")
  set(OPSMITH_CUDA_ARCHITECTURES "" CACHE STRING "GPUs to build the ops for, as after --arch; a failure is then fatal")
  install(CODE "set(op_cache [==[${OPSMITH_OP_CACHE}]==])")
  install(CODE "set(cuda_architectures [==[${OPSMITH_CUDA_ARCHITECTURES}]==])")
  install(SCRIPT cmake/prebuild_ops.cmake)
endif()

if(NOT SKBUILD AND NOT WIN32)
  # pip makes a launcher of its own.
  file(CREATE_LINK ../opsmith/bin/opsmith "${PROJECT_BINARY_DIR}/program_link" SYMBOLIC)
  install(FILES "${PROJECT_BINARY_DIR}/program_link" DESTINATION bin RENAME opsmith)
endif()
