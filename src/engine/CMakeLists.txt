file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_engine STATIC ${sources})
target_link_libraries(opsmith_engine PUBLIC opsmith_model opsmith_runtime)
