# The libraries that the tests load. Each one's path reaches them as a macro of its name in capitals.
add_library(exerciser_op MODULE ../../ops/exerciser/cpu/exerciser.cpp)
add_library(twin_op MODULE ../../ops/exerciser/cpu/exerciser.cpp)
add_library(future_op MODULE future_op.cpp)
add_library(fake_cuda_driver SHARED fake_cuda_driver.cpp)
if(WIN32)
  set_target_properties(fake_cuda_driver PROPERTIES PREFIX "" OUTPUT_NAME nvcuda)
else()
  set_target_properties(fake_cuda_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)
endif()

add_executable(runtime_test
  cuda_driver_test.cpp device_test.cpp isa_test.cpp op_library_test.cpp overlap_test.cpp signature_test.cpp
  thread_pool_test.cpp)
target_link_libraries(runtime_test PRIVATE opsmith_runtime GTest::gtest_main)

foreach(library exerciser_op twin_op future_op fake_cuda_driver)
  string(TOUPPER ${library} macro)
  target_compile_definitions(runtime_test PRIVATE ${macro}="$<TARGET_FILE:${library}>")
  add_dependencies(runtime_test ${library})
endforeach()

if(WIN32)
  add_library(fake_torch SHARED fake_torch.def future_op.cpp)
  set_target_properties(fake_torch PROPERTIES PREFIX "" OUTPUT_NAME torch_cpu)
  target_sources(runtime_test PRIVATE torch_pool_windows_test.cpp "${PROJECT_SOURCE_DIR}/src/bridge/torch_pool.cpp")
  target_compile_definitions(runtime_test PRIVATE FAKE_TORCH="$<TARGET_FILE:fake_torch>")
  add_dependencies(runtime_test fake_torch)
endif()

gtest_discover_tests(runtime_test)

# These use the real driver, if there is one, so they stay out of the fake one's process and folder.
add_executable(memory_test memory_test.cpp)
target_link_libraries(memory_test PRIVATE opsmith_runtime GTest::gtest_main)
set_target_properties(memory_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY memory)
gtest_discover_tests(memory_test)
