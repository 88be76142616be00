# What the pip package holds beside its Python files. src/bridge installs the module.
install(TARGETS opsmith_cli RUNTIME DESTINATION opsmith/bin)

if(SKBUILD_STATE STREQUAL "editable")
  # Ops are read from the checkout and built at first use, so that an edit takes effect at once.
  install(FILES "${OPSMITH_PACKAGE_DIR}/checkout.txt" DESTINATION opsmith)
else()
  install(DIRECTORY include ops DESTINATION opsmith)
  install(SCRIPT cmake/prebuild_ops.cmake)
endif()
