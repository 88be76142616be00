# Builds for Windows with MinGW, and runs the C++ tests and Windows Python under Wine.

readonly WINE_WORK=$PWD/build/wine

need_wine() {
  { command -v wine && command -v $MINGW; } >/dev/null && [[ -d $GOOGLETEST ]] && return
  system_install g++-mingw-w64-x86-64-posix wine wine64 googletest
}

# Python 3.12 calls a function that Wine 8 lacks.
need_windows_python() {
  [[ -f $WINE_WORK/python/python.exe ]] && return
  conda_install "$WINE_WORK/python" --platform win-64 python=3.11
  # Made on Linux, it has both Lib and lib, which are one name to Windows.
  rm -rf "$WINE_WORK/python/lib"
}

# GoogleTest, and the precompiled header with and without it: gcc takes from the folder whichever fits.
need_mingw_basics() (
  mkdir -p "$WINE_WORK/precompiled.hpp.gch"
  cd "$WINE_WORK"
  cmp -s ../../tools/precompiled.hpp precompiled.hpp && [[ gtest.a -nt $(command -v $MINGW) ]] && return
  rm -f gtest.a
  cp ../../tools/precompiled.hpp .
  # -Wpedantic changes a macro, so the header must be compiled with it as the sources are.
  local compile=("$MINGW" -std=c++20 -Wpedantic -isystem "$GOOGLETEST/include" -I "$GOOGLETEST")
  "${compile[@]}" -c $GOOGLETEST/src/gtest{-all,_main}.cc &
  "${compile[@]}" precompiled.hpp -o precompiled.hpp.gch/plain
  "${compile[@]}" precompiled.hpp -o precompiled.hpp.gch/tests -DOPSMITH_USES_GOOGLETEST
  wait $!
  x86_64-w64-mingw32-ar rcs gtest_main.a gtest_main.o
  x86_64-w64-mingw32-ar rcs gtest.a gtest-all.o
)

configure_for_windows() {
  "$TOOLS/cmake" -S . -B "$WINE_WORK/build" -G Ninja --toolchain cmake/mingw.cmake --log-level=WARNING \
    -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-include \"$WINE_WORK/precompiled.hpp\"" -DOPSMITH_TESTS=ON \
    -DPython_EXECUTABLE="$TOOLS/python" -DOPSMITH_WINDOWS_PYTHON="$WINE_WORK/python" \
    -DGTEST_INCLUDE_DIR=$GOOGLETEST/include -DGTEST_LIBRARY="$WINE_WORK/gtest.a" \
    -DGTEST_MAIN_LIBRARY="$WINE_WORK/gtest_main.a"
}

# Wine has no compiler, so the Linux program builds what the tests load, into the Windows package's own cache.
cross_build_ops() {
  OPSMITH_CACHE=$WINE_WORK/build/opsmith/prebuilt CXX=$MINGW \
    "$1" build tests/ops/exerciser --backend cpu --target windows-x86_64
}

# Call it in a subshell, whose end stops the server. The locale decides how Wine spells file names.
start_wine() {
  export WINEPREFIX=$WINE_WORK/prefix WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=;winedbg.exe=d' LC_ALL=C.UTF-8
  unset OPSMITH_CACHE CXX CUDA_HOME DISPLAY
  mkdir -p "$WINEPREFIX"
  trap 'wineserver --kill || true; wineserver --wait' EXIT
  wineserver --persistent
  # Wine's services inherit the streams of the first program, and would hold a pipe open.
  { wineboot --init && wine winecfg -v win10; } >"$WINE_WORK/boot.log" 2>&1 ||
    die "Wine did not start: see $WINE_WORK/boot.log"
}

test_under_wine() {
  local program failed=()
  for program in "$WINE_WORK"/build/{tests/cpp{,/*},opsmith/lib}/*_test.exe; do
    wine "$program" --gtest_brief=1 </dev/null | cat || failed+=("${program##*/}")
  done
  wine "$WINE_WORK/python/python.exe" -X utf8 -B tests/windows/check_package.py build/wine/build </dev/null 2>&1 | cat ||
    failed+=(check_package.py)
  ((${#failed[@]} == 0)) || die "these failed under Wine: ${failed[*]}"
}

run_wine() {
  need_tools
  need_wine
  need_windows_python
  need_wheel
  say "building for Windows"
  need_mingw_basics
  configure_for_windows
  "$TOOLS/cmake" --build "$WINE_WORK/build"
  cross_build_ops build/wheel/opsmith/bin/opsmith
  say "tests under Wine"
  (
    start_wine
    test_under_wine
  )
}
