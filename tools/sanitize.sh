# The C++ tests and the CPU kernels under AddressSanitizer and UBSan, and the threads under ThreadSanitizer.

readonly SANITIZE_WORK=$PWD/build/sanitize

# Usage: build_sanitized FOLDER SANITIZERS TARGET ...
build_sanitized() {
  "$TOOLS/cmake" -S . -B "$1" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DOPSMITH_SANITIZE="$2" \
    -DOPSMITH_TESTS=ON -DOPSMITH_BRIDGE=OFF -DPython_EXECUTABLE="$TOOLS/python"
  "$TOOLS/cmake" --build "$1" --target "${@:3}" -- --quiet
}

# The builder's own -O3 comes before the last flag here, and with sanitizers would take several times as long.
sanitized_kernels() {
  local compiler=$SANITIZE_WORK/compiler
  printf '#!/bin/sh\nexec %s "$@" -fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O0\n' "${CXX:-c++}" >"$compiler"
  chmod +x "$compiler"
  CXX=$compiler BUILDER=$SANITIZE_WORK/address/opsmith/bin/opsmith cpu_libraries "$SANITIZE_WORK/cache" native
}

run_sanitizers() {
  need_tools
  need_googletest
  export UBSAN_OPTIONS=print_stacktrace=1
  say "the thread pool, the engine and the I/O queue under TSan"
  build_sanitized "$SANITIZE_WORK/thread" thread runtime_test engine_test async_io_test
  # One test uses the pool in a forked child, which TSan forbids by default.
  TSAN_OPTIONS=die_after_fork=0:halt_on_error=1 \
    "$SANITIZE_WORK/thread/tests/cpp/runtime/runtime_test" --gtest_filter='ThreadPool*' --gtest_brief=1
  TSAN_OPTIONS=halt_on_error=1 "$SANITIZE_WORK/thread/tests/cpp/engine/engine_test" --gtest_filter='*Threads*' --gtest_brief=1
  TSAN_OPTIONS=halt_on_error=1 "$SANITIZE_WORK/thread/tests/cpp/async_io/async_io_test" --gtest_brief=1

  say "C++ tests under ASan and UBSan"
  build_sanitized "$SANITIZE_WORK/address" address,undefined all kernels_test
  # One test needs a crash to end as a signal. The excluded one links a program without the sanitizers to the library.
  ASAN_OPTIONS=handle_segv=0 "$TOOLS/ctest" --test-dir "$SANITIZE_WORK/address" --parallel "$(nproc)" --output-on-failure --no-tests=error \
    --exclude-regex InstalledPackage
  local libraries
  libraries=$(sanitized_kernels)
  test_kernels "this processor, under ASan and UBSan" "$(best_native_isa)" "$libraries" "$SANITIZE_WORK/address/$KERNELS_TEST"
}
