add_library(
  opsmith_os STATIC
  console_posix.cpp
  environment_posix.cpp
  files.cpp
  files_posix.cpp
  library_posix.cpp
  lock_posix.cpp
  process.cpp
  process_id_posix.cpp
  process_posix.cpp
  text.cpp)
target_link_libraries(opsmith_os PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
