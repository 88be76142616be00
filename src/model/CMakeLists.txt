file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_model STATIC ${sources})
target_link_libraries(opsmith_model PUBLIC opsmith_os)
