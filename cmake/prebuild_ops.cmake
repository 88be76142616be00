# Runs at install time: the installed program builds the bundled ops, and they become the package's own cache.
# It reads `op_cache` and `cuda_architectures`, which package.cmake sets.
set(package "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/opsmith")
set(ENV{OPSMITH_CACHE} "${op_cache}")
# Whoever can write to the build folder has chosen the program's code already.
set(ENV{OPSMITH_TRUST_CACHE} 1)

# A switch that was exported for DeepSpeed's install must not leave ops out of ours.
execute_process(COMMAND "${CMAKE_COMMAND}" -E environment OUTPUT_VARIABLE environment)
string(REGEX MATCHALL "DS_BUILD_[A-Za-z0-9_]*" switches "${environment}")
foreach(switch IN LISTS switches)
  unset(ENV{${switch}})
endforeach()

# Copies the entries that `opsmith build --json` names, each of which is <layout>/<slot>/<variant>/<library>.
function(add_to_package results)
  string(JSON count LENGTH "${results}" ops)
  math(EXPR last "${count} - 1")
  foreach(index RANGE ${last})
    string(JSON library GET "${results}" ops ${index} library)
    string(REPLACE "\\" "/" library "${library}")
    if(library MATCHES "^(.*/([^/]+/[^/]+)/[^/]+)/[^/]+$")
      file(COPY "${CMAKE_MATCH_1}" DESTINATION "${package}/prebuilt/${CMAKE_MATCH_2}" NO_SOURCE_PERMISSIONS)
    endif()
  endforeach()
endfunction()

set(build "${package}/bin/opsmith" build --json --backend)
execute_process(COMMAND ${build} cpu OUTPUT_VARIABLE results COMMAND_ERROR_IS_FATAL ANY)
add_to_package("${results}")

if(cuda_architectures)
  execute_process(COMMAND ${build} cuda --arch "${cuda_architectures}" OUTPUT_VARIABLE results COMMAND_ERROR_IS_FATAL ANY)
else()
  execute_process(COMMAND ${build} cuda OUTPUT_VARIABLE results RESULT_VARIABLE status ERROR_VARIABLE log)
  if(NOT status EQUAL 0)
    string(REGEX REPLACE "^error: " "" log "${log}")
    message(STATUS "The CUDA back ends will be built at first use: ${log}")
  endif()
endif()
if(results)
  add_to_package("${results}")
endif()
