# The rules go into the library as a list of bytes, since MSVC limits the length of a string.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS rules.txt)
file(READ rules.txt rules HEX)
string(REGEX REPLACE "(..)" "0x\\1,\n" rules "${rules}")
file(CONFIGURE OUTPUT rules.inc CONTENT "@rules@" @ONLY)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(opsmith_explain STATIC ${sources})
target_include_directories(opsmith_explain PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(opsmith_explain PUBLIC opsmith_probe)
