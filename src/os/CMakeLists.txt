file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_os STATIC ${sources})
target_link_libraries(opsmith_os PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
