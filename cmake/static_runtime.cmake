# Defines opsmith_static_runtime. What links it carries a private C++ runtime, so it does not depend on the libstdc++
# that conda or torch loaded first. Fedora and others ship the static one apart; without it the target does nothing.
include(CheckCXXSourceCompiles)
include(CMakePushCheckState)

# Unused parts of the runtime would otherwise raise the glibc version that is needed.
set(static_runtime_options -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL,--gc-sections)
add_library(opsmith_static_runtime INTERFACE)
# The sanitizers bring the shared runtime with them.
if(NOT WIN32 AND NOT OPSMITH_SANITIZE)
  cmake_push_check_state(RESET)
  set(CMAKE_REQUIRED_LINK_OPTIONS ${static_runtime_options})
  check_cxx_source_compiles("int main() { delete new int; }" OPSMITH_HAS_STATIC_RUNTIME)
  cmake_pop_check_state()
endif()
if(OPSMITH_HAS_STATIC_RUNTIME)
  target_link_options(opsmith_static_runtime INTERFACE ${static_runtime_options})
endif()
