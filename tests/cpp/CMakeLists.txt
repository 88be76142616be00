find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(
  builder_test
  build/cache_test.cpp
  build/content_key_test.cpp
  build/manifest_test.cpp
  build/plan_test.cpp
  os/os_test.cpp
  resolve/resolve_test.cpp)
target_include_directories(builder_test PRIVATE .)
target_link_libraries(builder_test PRIVATE opsmith_build GTest::gtest_main)
if(NOT MSVC)
  target_compile_options(builder_test PRIVATE -O0)
endif()
gtest_discover_tests(builder_test)

add_subdirectory(runtime)
