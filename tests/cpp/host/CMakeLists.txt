# The public header promises C++17.
add_executable(host_test host_test.cpp)
target_link_libraries(host_test PRIVATE opsmith_host GTest::gtest_main)
target_compile_definitions(host_test PRIVATE
  EXERCISER="${PROJECT_SOURCE_DIR}/tests/ops/exerciser" CACHE="${CMAKE_CURRENT_BINARY_DIR}/cache")
set_target_properties(host_test PROPERTIES CXX_STANDARD 17)
if(NOT MSVC)
  target_compile_options(host_test PRIVATE -O0)
endif()
gtest_discover_tests(host_test)
if(WIN32)
  # Windows has no run path.
  put_target_in(host_test "${OPSMITH_PACKAGE_DIR}/lib")
  return()
endif()

# installed_package.cmake runs it, on the library whose ops are built already.
add_executable(host_engine_test engine_test.cpp)
target_link_libraries(host_engine_test PRIVATE opsmith_host GTest::gtest_main)
target_compile_definitions(host_engine_test PRIVATE TINY_LLAMA="${PROJECT_SOURCE_DIR}/tests/data/tiny_llama")
target_compile_options(host_engine_test PRIVATE -O0)
set_target_properties(host_engine_test PROPERTIES CXX_STANDARD 17)

add_test(NAME InstalledPackage.RunsTheExampleWithoutPython COMMAND "${CMAKE_COMMAND}"
  "-DBUILD=${PROJECT_BINARY_DIR}" "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DWORK=${CMAKE_CURRENT_BINARY_DIR}/installed"
  "-DGENERATOR=${CMAKE_GENERATOR}" "-DMAKE=${CMAKE_MAKE_PROGRAM}" "-DCOMPILER=${CMAKE_CXX_COMPILER}"
  "-DENGINE_TEST=$<TARGET_FILE:host_engine_test>" -P "${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake")
