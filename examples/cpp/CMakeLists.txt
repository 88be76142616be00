cmake_minimum_required(VERSION 3.24)
project(opsmith_examples LANGUAGES CXX)

find_package(opsmith 0.1 CONFIG REQUIRED)

add_executable(scale main.cpp)
target_link_libraries(scale PRIVATE opsmith::opsmith)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE opsmith::opsmith)
