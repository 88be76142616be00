add_library(opsmith_resolve STATIC architecture.cpp gpu_target.cpp toolchain.cpp)
target_link_libraries(opsmith_resolve PUBLIC opsmith_probe)
