add_library(opsmith_os STATIC environment_posix.cpp library_posix.cpp text.cpp)
target_link_libraries(opsmith_os PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
