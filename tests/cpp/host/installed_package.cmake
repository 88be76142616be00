# Installs the build, moves the prefix, and builds and runs examples/cpp against it.

# Leaves standard output and error in `output` and `log`.
function(run expected_status)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE log)
  if(NOT status EQUAL expected_status)
    message(FATAL_ERROR "${ARGN} ended with ${status}:\n${output}${log}")
  endif()
  set(output "${output}" PARENT_SCOPE)
  set(log "${log}" PARENT_SCOPE)
endfunction()

function(expect text pattern)
  if(NOT text MATCHES "${pattern}")
    message(FATAL_ERROR "expected ${pattern}, but got:\n${text}")
  endif()
endfunction()

file(REMOVE_RECURSE "${WORK}")
set(ENV{OPSMITH_CACHE} "${WORK}/cache")
set(ENV{CUDA_VISIBLE_DEVICES} -1)
unset(ENV{TORCH_CUDA_ARCH_LIST})
unset(ENV{DESTDIR})
set(prefix "${WORK}/moved prefix")
set(example "${WORK}/example/scale")

run(0 "${CMAKE_COMMAND}" --install "${BUILD}" --prefix "${WORK}/first")
file(RENAME "${WORK}/first" "${prefix}")
run(0 "${CMAKE_COMMAND}" -S "${SOURCE}/examples/cpp" -B "${WORK}/example" -G "${GENERATOR}"
    "-DCMAKE_MAKE_PROGRAM=${MAKE}" "-DCMAKE_CXX_COMPILER=${COMPILER}" "-DCMAKE_PREFIX_PATH=${prefix}"
    # Another std::string than the library's, as a program that links an old libtorch has.
    -DCMAKE_CXX_FLAGS=-D_GLIBCXX_USE_CXX11_ABI=0)
run(0 "${CMAKE_COMMAND}" --build "${WORK}/example")

run(0 "${prefix}/bin/opsmith" new "${WORK}/my_op")
run(0 "${example}" "${WORK}/my_op")
expect("${output}" "^2\\.5\n5\n7\\.5\n10\n$")
expect("${log}" "my_op \\(cpu\\)")

# A bundled op was built at install time, so there is no progress before the error.
run(1 "${example}" transformer_inference)
expect("${log}" "^error: scale: there is no such function on cpu; there the op has layer_norm")

# The tokens are transformers'.
run(0 "${WORK}/example/generate" "${SOURCE}/tests/data/tiny_llama" 3 1 4)
expect("${output}" "^18 9 11 17 26 18 27 9 \n$")
run(1 "${WORK}/example/generate" "${WORK}/my_op" 3)
expect("${log}" "^error: cannot read .*config\\.json")
run(0 "${CMAKE_COMMAND}" -E env "LD_LIBRARY_PATH=${prefix}/opsmith/lib" "${ENGINE_TEST}")
expect("${output}" "PASSED  ] [1-9]")

# The loader lists every library that the run opens, late ones too.
run(0 "${CMAKE_COMMAND}" -E env LD_DEBUG=files "${example}" "${WORK}/my_op")
expect("${log}" "moved prefix/opsmith/lib/libopsmith\\.so")
expect("${log}" "my_op_cpu\\.so")
if(log MATCHES "libpython|libtorch")
  message(FATAL_ERROR "the example loads ${CMAKE_MATCH_0}")
endif()
