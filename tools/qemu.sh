# Runs the kernel tests on this x86-64 processor, on an emulated one without AVX2, and on an emulated Arm.

readonly QEMU_WORK=$PWD/build/qemu ARM=aarch64-linux-gnu
readonly KERNELS_TEST=tests/cpp/kernels/kernels_test

need_qemu() {
  [[ $(uname -m) == x86_64 ]] || die "this task runs on x86-64, and emulates the other processors"
  { command -v qemu-aarch64 && command -v qemu-x86_64 && command -v $ARM-g++; } >/dev/null &&
    [[ -d $GOOGLETEST ]] && return
  system_install g++-$ARM qemu-user googletest
}

need_arm_googletest() (
  mkdir -p "$QEMU_WORK"
  cd "$QEMU_WORK"
  [[ -f gtest.a ]] && return
  $ARM-g++ -std=c++20 -I $GOOGLETEST/include -I $GOOGLETEST -c $GOOGLETEST/src/gtest{-all,_main}.cc
  $ARM-ar rcs gtest_main.a gtest_main.o
  $ARM-ar rcs gtest.a gtest-all.o
)

build_arm_kernels_test() {
  need_arm_googletest
  "$TOOLS/cmake" -S . -B "$QEMU_WORK/arm" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=$ARM-g++ \
    -DOPSMITH_BRIDGE=OFF -DOPSMITH_TESTS=ON -DPython_EXECUTABLE="$TOOLS/python" \
    -DGTEST_INCLUDE_DIR=$GOOGLETEST/include \
    -DGTEST_LIBRARY="$QEMU_WORK/gtest.a" -DGTEST_MAIN_LIBRARY="$QEMU_WORK/gtest_main.a"
  "$TOOLS/cmake" --build "$QEMU_WORK/arm" --target kernels_test -- --quiet
}

# Usage: cpu_libraries CACHE TARGET   Builds what the cache lacks, and prints each library's path.
cpu_libraries() {
  OPSMITH_CACHE=$1 build/wheel/opsmith/bin/opsmith build --backend cpu --target "$2" --json |
    "$TOOLS/python" -c 'import json, sys; print(*(op["library"] for op in json.load(sys.stdin)["ops"]), sep="\n")'
}

# As the system sees it, which the tests hold against what the runtime finds.
best_native_isa() {
  local flag
  for flag in avx2 fma f16c; do grep -qw $flag /proc/cpuinfo || { echo baseline && return; }; done
  for flag in avx512{f,bw,dq,vl}; do grep -qw "$flag" /proc/cpuinfo || { echo avx2 && return; }; done
  echo avx512
}

# Usage: test_kernels TITLE BEST_ISA LIBRARIES COMMAND ...
test_kernels() {
  say "kernel tests on $1"
  KERNELS_BEST_ISA=$2 KERNELS_LIBRARIES=$3 "${@:4}" --gtest_brief=1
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
}
