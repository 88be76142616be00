file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_model STATIC ${sources})
target_link_libraries(opsmith_model PUBLIC opsmith_os)
if(NOT MSVC)
  # All but the conversion of weights reads a few kilobytes of JSON, and would only take longer to compile.
  target_compile_options(opsmith_model PRIVATE $<$<CONFIG:Release>:-O1>)
  set_source_files_properties(cast.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3> SKIP_UNITY_BUILD_INCLUSION ON)
endif()
