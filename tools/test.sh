# The tests that run on this machine's own processor and system.

readonly TEST_PACKAGES=(pytest pytest-xdist hypothesis numpy setuptools 'ml_dtypes>=0.5')
readonly OLDEST_PACKAGES=(torch==2.1.2 transformers==4.39.3 accelerate==0.28.0 peft==0.10.0 'numpy<2')
readonly OP_TESTS=(tests/python/{kernels,inference,optim,quant})

# Usage: find_python VERSION ...   Prints the first of them that is here.
find_python() {
  local version python
  for version; do
    for python in "python$version" "${PYENV_ROOT:-${HOME:-}/.pyenv}/versions/$version".*/bin/python; do
      "$python" -c 'import sys; print(sys.executable)' 2>/dev/null && return
    done
  done
  return 1
}

# Usage: need_environment FOLDER PYTHON PACKAGE ...   It holds $WHEEL, or else the one that need_wheel made.
need_environment() {
  say "Python tests with ${*:3}"
  [[ -x $1/bin/python ]] || "$TOOLS/uv" venv --quiet --python "$2" "$1"
  uv_install --python "$1/bin/python" "${@:3}" "${TEST_PACKAGES[@]}"
  install_wheel "$1/bin/python" "${WHEEL:-}"
}

# Usage: run_pytest FOLDER ARGUMENT ...
# A worker for each core, so idle OpenMP threads must sleep rather than spin. uv leaves no bytecode, so let Python.
run_pytest() {
  (
    unset PYTHONDONTWRITEBYTECODE
    OMP_WAIT_POLICY=passive "$1/bin/python" -m pytest -q --numprocesses=auto --maxprocesses=8 --dist=worksteal "${@:2}"
  )
}

test_cpp() {
  say "C++ tests"
  build_cpp_tests all
  "$TOOLS/ctest" --test-dir build/wheel --parallel "$(nproc)" --output-on-failure --no-tests=error
}

test_on_older_versions() {
  need_environment build/middle .venv/bin/python torch transformers==4.55.4
  run_pytest build/middle tests/python/inference
  local python
  # torch 2.1 has no wheels for anything newer than Python 3.11.
  if python=$(find_python 3.10 3.11); then
    need_environment build/oldest "$python" "${OLDEST_PACKAGES[@]}"
    # The tests that are left out are those of the program, which uses neither.
    run_pytest build/oldest "${OP_TESTS[@]}" tests/python/dropin tests/python/test_{bridge_*,loader}.py
  else
    say "there is no Python 3.10 or 3.11 here, so torch 2.1 goes untested"
    need_environment build/oldest .venv/bin/python torch transformers==4.39.3
    run_pytest build/oldest tests/python/inference
  fi
}

# XTTS meets the stand-in first, and then the real DeepSpeed. Stock XTTS, the reference, fails on transformers 5.27, and
# imports six without asking for it.
test_as_drop_in() {
  rm -rf build/dropin
  need_environment build/dropin .venv/bin/python torch transformers==5.17.0 coqui-tts==0.28.0 torchaudio torchcodec six
  run_pytest build/dropin tests/xtts
  need_environment build/dropin .venv/bin/python deepspeed
  run_pytest build/dropin tests/deepspeed
  run_pytest build/dropin tests/xtts
}

run_tests() {
  need_tools
  need_googletest
  need_nvcc
  need_wheel
  test_cpp
  export OPSMITH_CACHE=$PWD/build/cache
  need_environment .venv python3 torch transformers accelerate peft
  run_pytest .venv tests/python
  test_on_older_versions
  test_as_drop_in
}

# Usage: test_without_compiler NAME PYTHON_VERSIONS PACKAGE ...
test_without_compiler() {
  local folder=$PWD/build/release/$1 python
  # shellcheck disable=SC2086
  python=$(find_python $2) || die "this needs one of these versions of Python: $2"
  need_environment "$folder" "$python" "${@:3}"
  rm -rf "$folder/cache"
  (
    unset CC CXX CUDAHOSTCXX CUDA_HOME CUDA_PATH CONDA_PREFIX
    PATH=$folder/bin OPSMITH_CACHE=$folder/cache run_pytest "$folder" "${OP_TESTS[@]}"
  )
  [[ ! -e $folder/cache/ops-v1 ]] || die "the wheel lacks an op, which the tests had to build in $folder/cache"
}

test_wheel() {
  WHEEL=$(cd "$CALLED_FROM" && realpath --canonicalize-existing -- "$1")
  need_tools
  test_without_compiler oldest 3.10 "${OLDEST_PACKAGES[@]}"
  test_without_compiler middle "3.12 3.11" torch==2.8.0 transformers==4.55.4 accelerate
  test_without_compiler newest "3.15 3.14 3.13" torch transformers accelerate
}

compile_cuda() {
  need_tools
  need_nvcc
  need_wheel
  say "CUDA back ends"
  OPSMITH_CACHE=$PWD/build/cache build/wheel/opsmith/bin/opsmith build --backend cuda --arch '7.5;9.0'
}
