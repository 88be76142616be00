# The GPU kernels' tilings are pure functions, so they are tested with no GPU and no toolkit.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(tiling_test ${sources})
target_include_directories(tiling_test PRIVATE "${PROJECT_SOURCE_DIR}/include" "${PROJECT_SOURCE_DIR}/ops"
                           "${PROJECT_SOURCE_DIR}/ops/transformer_inference")
target_link_libraries(tiling_test PRIVATE GTest::gtest_main)
if(NOT MSVC)
  target_compile_options(tiling_test PRIVATE -O0)
endif()
gtest_discover_tests(tiling_test)
