file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_resolve STATIC ${sources})
target_link_libraries(opsmith_resolve PUBLIC opsmith_probe)
