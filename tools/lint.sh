# The linters and the formatters.

readonly LINTERS=(clang-format==23.1.5 clang-tidy==23.1.7 ruff==0.17.8 mypy==2.5.0)

need_linters() {
  need_tools
  uv_install --python "$TOOLS/python" "${LINTERS[@]}"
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
  [[ -x build/actionlint/bin/actionlint ]] || conda_install build/actionlint actionlint
  say "linting"
  "$TOOLS/cmake" -S . -B build/lint -G Ninja --log-level=WARNING -DOPSMITH_TESTS=ON -DCMAKE_UNITY_BUILD=OFF \
    -DPython_EXECUTABLE="$TOOLS/python"
  local failed=()
  clang_format --dry-run --Werror || failed+=(clang-format)
  "$TOOLS/ruff" check || failed+=(ruff-check)
  "$TOOLS/ruff" format --check || failed+=(ruff-format)
  "$TOOLS/mypy" --python-executable .venv/bin/python || failed+=(mypy)
  build/actionlint/bin/actionlint .github/workflows/*.yml || failed+=(actionlint)
  "$TOOLS/python" tools/tidy.py build/lint || failed+=(clang-tidy)
  ((${#failed[@]} == 0)) || die "these found faults: ${failed[*]}; ./dev format mends those of layout"
}

run_format() {
  need_linters
  clang_format -i
  "$TOOLS/ruff" check --fix-only
  "$TOOLS/ruff" format
}
