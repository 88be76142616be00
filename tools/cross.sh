# What the tasks for Wine, QEMU and the sanitizers share.

readonly KERNELS_TEST=tests/cpp/kernels/kernels_test

# Usage: configure_cross_tests FOLDER COMPILER CMAKE_ARGUMENT ...   GoogleTest is built from Debian's sources.
configure_cross_tests() {
  local googletest=$1/googletest
  [[ -f $googletest/gtest.a ]] || (
    mkdir -p "$googletest"
    cd "$googletest"
    "$2" -std=c++20 -I $GOOGLETEST/include -I $GOOGLETEST -c $GOOGLETEST/src/gtest{-all,_main}.cc
    archiver=$("$2" -print-prog-name=ar)
    "$archiver" rcs gtest_main.a gtest_main.o
    "$archiver" rcs gtest.a gtest-all.o
  )
  "$TOOLS/cmake" -S . -B "$1" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=None -DOPSMITH_TESTS=ON \
    -DPython_EXECUTABLE="$TOOLS/python" -DGTEST_INCLUDE_DIR=$GOOGLETEST/include \
    -DGTEST_LIBRARY="$googletest/gtest.a" -DGTEST_MAIN_LIBRARY="$googletest/gtest_main.a" "${@:3}"
}

# Usage: cpu_libraries CACHE TARGET [OP ...]   Builds what the cache lacks, and prints each library's path.
# $BUILDER is the program that builds them; by default, the one that need_wheel made.
cpu_libraries() {
  OPSMITH_CACHE=$1 "${BUILDER:-build/wheel/opsmith/bin/opsmith}" build "${@:3}" --backend cpu --target "$2" --json |
    "$TOOLS/python" -c 'import json, sys; print(*(op["library"] for op in json.load(sys.stdin)["ops"]), sep="\n")'
}

# Usage: test_kernels TITLE BEST_ISA LIBRARIES COMMAND ...
test_kernels() {
  say "kernel tests on $1"
  KERNELS_BEST_ISA=$2 KERNELS_LIBRARIES=$3 "${@:4}" --gtest_brief=1
}

# As the system sees it, which the tests hold against what the runtime finds.
best_native_isa() {
  local flag
  for flag in avx2 fma f16c; do grep -qw $flag /proc/cpuinfo || { echo baseline && return; }; done
  for flag in avx512{f,bw,dq,vl}; do grep -qw "$flag" /proc/cpuinfo || { echo avx2 && return; }; done
  echo avx512
}
