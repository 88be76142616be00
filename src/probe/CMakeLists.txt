file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_probe STATIC ${sources})
target_link_libraries(opsmith_probe PUBLIC opsmith_os)
