add_library(opsmith_probe STATIC driver.cpp tools.cpp)
target_link_libraries(opsmith_probe PUBLIC opsmith_os)
