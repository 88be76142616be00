add_library(faulty_cpu_op MODULE faulty_op.cpp)
add_library(faulty_cuda_op MODULE faulty_op.cpp)
target_compile_definitions(faulty_cuda_op PRIVATE OPSMITH_BACKEND_CUDA)
target_link_libraries(faulty_cuda_op PRIVATE fake_cuda_driver)

add_executable(check_test check_test.cpp element_test.cpp script_test.cpp)
target_include_directories(check_test PRIVATE ..)
target_link_libraries(check_test PRIVATE opsmith_check GTest::gtest_main)
target_compile_definitions(check_test PRIVATE
  PROGRAM="$<TARGET_FILE:opsmith_cli>"
  EXERCISER_OP="$<TARGET_FILE:exerciser_op>"
  FAULTY_CPU_OP="$<TARGET_FILE:faulty_cpu_op>"
  FAULTY_CUDA_OP="$<TARGET_FILE:faulty_cuda_op>"
  FAKE_DRIVER_FOLDER="$<TARGET_FILE_DIR:fake_cuda_driver>")
add_dependencies(check_test opsmith_cli exerciser_op faulty_cpu_op faulty_cuda_op)
if(NOT MSVC)
  target_compile_options(check_test PRIVATE -O0)
endif()
gtest_discover_tests(check_test)
