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

configure_for_windows() {
  configure_cross_tests "$WINE_WORK/build" $MINGW --toolchain cmake/mingw.cmake -DOPSMITH_WINDOWS_PYTHON="$WINE_WORK/python"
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
  configure_for_windows
  "$TOOLS/cmake" --build "$WINE_WORK/build" --target all kernels_test -- --quiet
  # Wine has no compiler, so the Linux program builds what the tests load.
  local libraries
  CXX=$MINGW cpu_libraries "$WINE_WORK/build/opsmith/prebuilt" windows-x86_64 tests/ops/exerciser
  libraries=$(CXX=$MINGW cpu_libraries "$WINE_WORK/cache" windows-x86_64)
  say "tests under Wine"
  (
    start_wine
    KERNELS_BEST_ISA=$(best_native_isa) KERNELS_LIBRARIES=$libraries test_under_wine
  )
}
