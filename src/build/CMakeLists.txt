file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_build STATIC ${sources})
target_link_libraries(opsmith_build PUBLIC opsmith_resolve)
