# The libraries that the tests load. Each one's path reaches them as a macro of its name in capitals.
add_library(exerciser_op MODULE ../../ops/exerciser/cpu/exerciser.cpp)
add_library(twin_op MODULE ../../ops/exerciser/cpu/exerciser.cpp)
add_library(future_op MODULE future_op.cpp)
add_library(fake_cuda_driver SHARED fake_cuda_driver.cpp)
set_target_properties(fake_cuda_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)

add_executable(runtime_test
  cuda_driver_test.cpp device_test.cpp isa_test.cpp op_library_test.cpp overlap_test.cpp signature_test.cpp
  thread_pool_test.cpp)
target_link_libraries(runtime_test PRIVATE opsmith_runtime GTest::gtest_main)

foreach(library exerciser_op twin_op future_op fake_cuda_driver)
  string(TOUPPER ${library} macro)
  set_target_properties(${library} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
  target_compile_definitions(runtime_test PRIVATE ${macro}="$<TARGET_FILE:${library}>")
  add_dependencies(runtime_test ${library})
endforeach()

gtest_discover_tests(runtime_test)
