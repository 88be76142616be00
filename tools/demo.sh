# The README's demo.

run_demo() {
  need_tools
  if nvidia-smi -L >/dev/null 2>&1; then need_nvcc; fi
  need_venv
  say "installing torch and transformers"
  uv_install --python .venv/bin/python torch transformers
  need_wheel
  install_wheel .venv/bin/python
  local root=$PWD
  cd "$CALLED_FROM" # so that a relative --model means what the user meant
  exec "$root/.venv/bin/python" "$root/examples/demo.py" "$@"
}
