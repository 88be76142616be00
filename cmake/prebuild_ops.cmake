# Runs at install time: the installed program builds the bundled ops into the package's own cache.
set(package "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/opsmith")
set(ENV{OPSMITH_CACHE} "${package}/prebuilt")

# A switch that was exported for DeepSpeed's install must not leave ops out of ours.
execute_process(COMMAND "${CMAKE_COMMAND}" -E environment OUTPUT_VARIABLE environment)
string(REGEX MATCHALL "DS_BUILD_[A-Za-z0-9_]*" switches "${environment}")
foreach(switch IN LISTS switches)
  unset(ENV{${switch}})
endforeach()

execute_process(COMMAND "${package}/bin/opsmith" build --backend cpu COMMAND_ERROR_IS_FATAL ANY)

execute_process(
  COMMAND "${package}/bin/opsmith" build --backend cuda
  RESULT_VARIABLE cuda_status
  ERROR_VARIABLE cuda_log
  OUTPUT_QUIET)
if(NOT cuda_status EQUAL 0)
  string(REGEX REPLACE "^error: " "" cuda_log "${cuda_log}")
  message(STATUS "The CUDA back ends will be built at first use: ${cuda_log}")
endif()

file(GLOB locks "${package}/prebuilt/*/*/lock")
if(locks)
  file(REMOVE ${locks})
endif()
