# The source distribution and this processor's manylinux wheel, in dist/.

# CUDA 12.8 reaches sm_120 and runs on every CUDA 12 and 13 driver. gcc 13 and these headers suit it.
need_release_toolchain() {
  local folder=$1 platform=linux-64
  [[ $(uname -m) == aarch64 ]] && platform=linux-aarch64
  [[ -f $folder/ready ]] && return
  say "installing CUDA 12.8, gcc and the headers of glibc 2.28"
  conda_install "$folder" --always-copy python=3.10 "gxx_impl_$platform=13" "sysroot_$platform=2.28" \
    cuda-version=12.8 cuda-nvcc-tools "cuda-nvcc-dev_$platform" cuda-cudart-dev cuda-cudart-static cuda-cccl
  # conda's gcc would make every library look in this folder first, on every user's machine.
  sed -i 's/%{!static:-rpath [^}]*}//' "$folder"/lib/gcc/*/*/specs
  touch "$folder/ready"
}

run_release() {
  local work=$PWD/build/release
  local toolchain=$work/toolchain
  need_tools
  need_release_toolchain "$toolchain"
  install_tools auditwheel patchelf abi3audit
  rm -rf "$work/made"

  say "building the source distribution, and the wheel from it"
  local compiler=$toolchain/bin/$(uname -m)-conda-linux-gnu-g++
  CXX=$compiler CUDAHOSTCXX=$compiler CUDA_HOME=$toolchain \
    "$TOOLS/uv" build --python "$toolchain/bin/python" --out-dir "$work/made" --build-constraints $LOCKS/tools.txt \
    --config-setting "cmake.define.OPSMITH_OP_CACHE=$work/op_cache" \
    --config-setting "cmake.define.OPSMITH_CUDA_ARCHITECTURES=$("$TOOLS/python" tools/check_wheel.py --architectures)"

  say "checking the wheel"
  "$TOOLS/auditwheel" repair --plat "manylinux_2_28_$(uname -m)" --only-plat --wheel-dir "$work/made/tagged" "$work"/made/*.whl
  "$TOOLS/abi3audit" --strict --summary "$work"/made/tagged/*.whl
  "$TOOLS/python" tools/check_wheel.py "$work"/made/tagged/*.whl
  mkdir -p dist
  mv -v "$work"/made/*.tar.gz "$work"/made/tagged/*.whl dist
}
