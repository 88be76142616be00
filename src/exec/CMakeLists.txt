file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_exec STATIC ${sources})
target_link_libraries(opsmith_exec PUBLIC opsmith_build)
