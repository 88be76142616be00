# What the tests of Windows run and load. Each one's path reaches them as a macro of its name in capitals.
add_executable(puppet puppet_windows.cpp)
target_link_libraries(puppet PRIVATE opsmith_os)
if(MINGW)
  target_link_options(puppet PRIVATE -municode)
endif()

add_library(needed_dll SHARED dll_windows.cpp)
add_library(needing_dll SHARED dll_windows.cpp)
target_compile_definitions(needing_dll PRIVATE NEEDS_THE_OTHER)
target_link_libraries(needing_dll PRIVATE needed_dll)

file(GLOB users ../*_windows_test.cpp ../../build/*_windows_test.cpp ../../build/run_test.cpp)
foreach(target puppet needed_dll needing_dll)
  string(TOUPPER ${target} macro)
  set_property(SOURCE ${users} TARGET_DIRECTORY builder_test
               APPEND PROPERTY COMPILE_DEFINITIONS ${macro}="$<TARGET_FILE:${target}>")
  add_dependencies(builder_test ${target})
endforeach()
