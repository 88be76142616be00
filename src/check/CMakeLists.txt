file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_check STATIC ${sources})
target_link_libraries(opsmith_check PUBLIC opsmith_build opsmith_runtime)
