add_library(opsmith_runtime STATIC
  cuda_code.cpp cuda_driver.cpp device.cpp gpu.cpp isa.cpp memory.cpp memory_cpu.cpp memory_gpu.cpp named_call.cpp
  op_library.cpp overlap.cpp signature.cpp stream.cpp thread_pool.cpp)
target_link_libraries(opsmith_runtime PUBLIC opsmith_os)
