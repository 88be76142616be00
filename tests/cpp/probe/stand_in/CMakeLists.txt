add_executable(stand_in main.cpp)
target_link_libraries(stand_in PRIVATE opsmith_os)
add_dependencies(builder_test stand_in)
set_property(SOURCE ../msvc_test.cpp ../windows_cuda_test.cpp TARGET_DIRECTORY builder_test
             PROPERTY COMPILE_DEFINITIONS OPSMITH_STAND_IN="$<TARGET_FILE:stand_in>")
