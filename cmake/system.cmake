# What differs between systems and compilers, for every target.
if(MSVC)
  # As the C++ runtime is private on Linux, so that no redistributable is needed.
  set(CMAKE_MSVC_RUNTIME_LIBRARY "MultiThreaded$<$<CONFIG:Debug>:Debug>")
  add_compile_options(/W4 /utf-8 /EHsc /permissive- /bigobj /Zc:__cplusplus
                      $<$<CXX_COMPILER_ID:MSVC>:/Zc:preprocessor>)
  add_compile_definitions(NOMINMAX _CRT_SECURE_NO_WARNINGS)
else()
  add_compile_options(-Wall -Wextra -Wpedantic -Wshadow)
  # gcc takes a source in a batch for a header, where a private type would be a fault.
  add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endif()
if(OPSMITH_SANITIZE)
  add_compile_options(-fsanitize=${OPSMITH_SANITIZE} -fno-sanitize-recover=all -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${OPSMITH_SANITIZE})
endif()
if(MINGW)
  # Otherwise each program and DLL would need MinGW's own DLLs beside it.
  add_link_options(-static)
endif()

# Sets `result` to the files that match the patterns, less those named for the other system.
function(glob_for_system result)
  file(GLOB files CONFIGURE_DEPENDS ${ARGN})
  if(WIN32)
    list(FILTER files EXCLUDE REGEX "_posix(_test)?\\.cpp$")
  else()
    list(FILTER files EXCLUDE REGEX "_windows(_test)?\\.cpp$")
  endif()
  set(${result} ${files} PARENT_SCOPE)
endfunction()

# A generator expression keeps Visual Studio's generator from adding a folder for each configuration.
function(put_target_in target folder)
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "$<1:${folder}>" RUNTIME_OUTPUT_DIRECTORY "$<1:${folder}>")
endfunction()
