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

# pip hides all that a successful install prints, so the package keeps each error, and tells of it at the op's first use.
function(keep_failures results)
  string(JSON count LENGTH "${results}" ops)
  math(EXPR last "${count} - 1")
  foreach(index RANGE ${last})
    foreach(key name backend status reason)
      string(JSON ${key} GET "${results}" ops ${index} ${key})
    endforeach()
    if(status STREQUAL "failed")
      file(WRITE "${package}/prebuilt/failed/${name}-${backend}.log" "${reason}\n")
      message(WARNING "${name} (${backend}) will be built at first use, since it failed now: ${reason}")
    endif()
  endforeach()
endfunction()

file(REMOVE_RECURSE "${package}/prebuilt/failed")
set(build "${package}/bin/opsmith" build --json)
execute_process(COMMAND ${build} --backend cpu OUTPUT_VARIABLE results COMMAND_ERROR_IS_FATAL ANY)
add_to_package("${results}")

if(cuda_architectures)
  execute_process(COMMAND ${build} --backend cuda --arch "${cuda_architectures}" OUTPUT_VARIABLE results
                  COMMAND_ERROR_IS_FATAL ANY)
else()
  # With no --backend, the CUDA ones are skipped where there is no GPU to build them for, which is no failure.
  execute_process(COMMAND ${build} OUTPUT_VARIABLE results ERROR_VARIABLE log ENCODING UTF-8)
  if(NOT results)
    message(FATAL_ERROR "opsmith build ended with no result:\n${log}\n"
                        "  fix: to install without the CUDA back ends, set CUDA_VISIBLE_DEVICES=-1")
  endif()
  keep_failures("${results}")
endif()
add_to_package("${results}")
