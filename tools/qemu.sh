# Runs the kernel tests on this x86-64 processor, on an emulated one without AVX2, and on emulated Arms with and without sdot.

readonly QEMU_WORK=$PWD/build/qemu ARM=aarch64-linux-gnu

need_qemu() {
  [[ $(uname -m) == x86_64 ]] || die "this task runs on x86-64, and emulates the other processors"
  { command -v qemu-aarch64 && command -v qemu-x86_64 && command -v $ARM-g++; } >/dev/null &&
    [[ -d $GOOGLETEST ]] && return
  system_install g++-$ARM qemu-user googletest
}

build_arm_kernels_test() {
  configure_cross_tests "$QEMU_WORK/arm" $ARM-g++ -DOPSMITH_BRIDGE=OFF \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=$ARM-g++
  "$TOOLS/cmake" --build "$QEMU_WORK/arm" --target kernels_test -- --quiet
}

run_qemu() {
  need_tools
  need_googletest
  need_qemu
  need_wheel
  local libraries
  build_cpp_tests kernels_test
  libraries=$(cpu_libraries "$PWD/build/wheel/op_cache" linux-x86_64)
  test_kernels "this processor" "$(best_native_isa)" "$libraries" build/wheel/$KERNELS_TEST
  test_kernels "an x86 without AVX" baseline "$libraries" qemu-x86_64 -cpu Nehalem build/wheel/$KERNELS_TEST

  say "building for aarch64"
  build_arm_kernels_test
  libraries=$(CXX=$ARM-g++ cpu_libraries "$QEMU_WORK/cache" linux-aarch64)
  test_kernels aarch64 neon "$libraries" qemu-aarch64 -cpu cortex-a72 -L /usr/$ARM "$QEMU_WORK/arm/$KERNELS_TEST"
  test_kernels "aarch64 with sdot" neon "$libraries" qemu-aarch64 -cpu cortex-a76 -L /usr/$ARM \
    "$QEMU_WORK/arm/$KERNELS_TEST" --gtest_filter='*CodedProducts*'
}
