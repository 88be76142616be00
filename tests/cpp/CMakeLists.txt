find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS build/*.cpp os/*.cpp probe/*.cpp resolve/*.cpp)
add_executable(builder_test ${sources})
target_include_directories(builder_test PRIVATE .)
target_link_libraries(builder_test PRIVATE opsmith_build GTest::gtest_main)
if(NOT MSVC)
  target_compile_options(builder_test PRIVATE -O0)
endif()
gtest_discover_tests(builder_test)

add_subdirectory(runtime)
