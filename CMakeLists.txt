cmake_minimum_required(VERSION 3.24)
project(opsmith VERSION 0.1.0 LANGUAGES CXX)

option(OPSMITH_BRIDGE "Build the Python module" ON)
option(OPSMITH_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(MSVC)
  add_compile_options(/W4 /utf-8)
else()
  add_compile_options(-Wall -Wextra -Wpedantic -Wshadow)
endif()
include_directories(include src)

find_package(Threads REQUIRED)
include(cmake/json.cmake)
include(cmake/static_runtime.cmake)

# The build folder is laid out as the package is, so the program and the bridge work from there too.
set(OPSMITH_PACKAGE_DIR "${PROJECT_BINARY_DIR}/opsmith")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${OPSMITH_PACKAGE_DIR}")
file(CONFIGURE OUTPUT "${OPSMITH_PACKAGE_DIR}/checkout.txt" CONTENT "@PROJECT_SOURCE_DIR@" @ONLY)

foreach(part os probe resolve build runtime cli)
  add_subdirectory(src/${part})
endforeach()
if(OPSMITH_BRIDGE)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  add_subdirectory(src/bridge)
endif()
include(cmake/package.cmake)

if(OPSMITH_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
