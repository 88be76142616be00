# `./dev qemu` and `./dev wine` build and run it, since it needs the bundled ops for each processor.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(kernels_test EXCLUDE_FROM_ALL ${sources})
target_link_libraries(kernels_test PRIVATE opsmith_engine GTest::gtest_main)
if(NOT MSVC)
  target_compile_options(kernels_test PRIVATE -O0)
endif()
