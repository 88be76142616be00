cmake_minimum_required(VERSION 3.24)
project(opsmith VERSION 0.1.0 LANGUAGES CXX)

option(OPSMITH_BRIDGE "Build the Python module" ON)
option(OPSMITH_TESTS "Build the C++ tests" OFF)
set(OPSMITH_SANITIZE "" CACHE STRING "Sanitizers of gcc or clang to build with, as after -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Most of a compilation goes to the same few headers, so each folder is one batch. Its private names must not clash.
option(CMAKE_UNITY_BUILD "Compile several sources at a time" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

include(cmake/system.cmake)
include_directories(include src)

find_package(Threads REQUIRED)
include(cmake/json.cmake)
include(cmake/static_runtime.cmake)

# The build folder is laid out as the package is, so the program and the bridge work from there too.
set(OPSMITH_PACKAGE_DIR "${PROJECT_BINARY_DIR}/opsmith")
file(CONFIGURE OUTPUT "${OPSMITH_PACKAGE_DIR}/checkout.txt" CONTENT "@PROJECT_SOURCE_DIR@" @ONLY)

foreach(part base os probe resolve build explain exec wheel runtime model engine check host cli)
  add_subdirectory(src/${part})
endforeach()
if(NOT MSVC)
  # These parts wait on files and compilers, so optimising them further would only make the install slower.
  foreach(part os probe resolve build exec wheel check cli)
    target_compile_options(opsmith_${part} PRIVATE $<$<CONFIG:Release>:-O1>)
  endforeach()
endif()
if(OPSMITH_BRIDGE)
  add_subdirectory(src/bridge)
endif()
include(cmake/package.cmake)

if(OPSMITH_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
