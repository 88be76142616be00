# The linters and the formatters.

need_linters() {
  need_tools
  install_tools clang-format clang-tidy ruff mypy
}

clang_format() {
  find examples include ops src tests -regex '.*\.\(h\|hpp\|cpp\|cu\|cuh\)' -print0 | xargs -0 "$TOOLS/clang-format" "$@"
}

run_lint() {
  need_linters
  need_googletest
  need_nvcc
  command -v "$MINGW" >/dev/null || system_install g++-mingw-w64-x86-64-posix
  need_venv
  install_locked .venv newest
  [[ -x build/actionlint/bin/actionlint ]] || conda_install build/actionlint actionlint=1.7.12
  say "linting"
  "$TOOLS/cmake" -S . -B build/lint -G Ninja --log-level=WARNING -DOPSMITH_TESTS=ON -DCMAKE_UNITY_BUILD=OFF \
    -DPython_EXECUTABLE="$TOOLS/python"
  local failed=()
  clang_format --dry-run --Werror || failed+=(clang-format)
  "$TOOLS/ruff" check || failed+=(ruff-check)
  "$TOOLS/ruff" format --check || failed+=(ruff-format)
  "$TOOLS/mypy" --python-executable .venv/bin/python || failed+=(mypy)
  "$TOOLS/python" tools/layers.py || failed+=(layers)
  build/actionlint/bin/actionlint .github/workflows/*.yml || failed+=(actionlint)
  "$TOOLS/python" tools/tidy.py build/lint || failed+=(clang-tidy)
  ((${#failed[@]} == 0)) || die "these found faults: ${failed[*]}; ./dev format mends those of layout"
}

run_format() {
  need_linters
  clang_format -i
  "$TOOLS/ruff" check --fix-only
  "$TOOLS/ruff" format
  "$TOOLS/python" tools/causes.py
}
