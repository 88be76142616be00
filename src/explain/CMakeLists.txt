file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_explain STATIC ${sources})
target_link_libraries(opsmith_explain PUBLIC opsmith_probe)
if(NOT MSVC)
  # Tables gain nothing from the optimiser, which is slow on them.
  file(GLOB tables rules_*.cpp)
  set_source_files_properties(${tables} PROPERTIES COMPILE_OPTIONS -O0)
endif()
