find_package(GTest REQUIRED)
include(GoogleTest)

foreach(part kernels runtime)
  if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/${part}/CMakeLists.txt")
    add_subdirectory(${part})
  endif()
endforeach()
