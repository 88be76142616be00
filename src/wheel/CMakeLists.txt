file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_wheel STATIC ${sources})
target_link_libraries(opsmith_wheel PUBLIC opsmith_build)
