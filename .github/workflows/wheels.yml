name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.12
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for several versions of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: .ci/run

  linux:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.14
            3.12
      - uses: mamba-org/setup-micromamba@v2
      - name: Make room for several versions of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - run: ./dev release
      - run: ./dev test-wheel dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/

  windows:
    # CUDA 12.8 accepts Visual Studio 2022, and no later one.
    runs-on: windows-2022
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install CUDA 12.8
        shell: pwsh
        run: |
          $installer = "$env:RUNNER_TEMP\cuda.exe"
          Invoke-WebRequest -OutFile $installer https://developer.download.nvidia.com/compute/cuda/12.8.1/network_installers/cuda_12.8.1_windows_network.exe
          $process = Start-Process -Wait -PassThru $installer -ArgumentList "-s nvcc_12.8 cudart_12.8 thrust_12.8"
          if ($process.ExitCode -ne 0) { exit $process.ExitCode }
          Add-Content $env:GITHUB_ENV "CUDA_PATH=$env:ProgramFiles\NVIDIA GPU Computing Toolkit\CUDA\v12.8"
      - name: Build the wheel with MSVC
        run: |
          python -m pip install -c tools/environments/tools.txt abi3audit uv
          uv build -b tools/environments/tools.txt -C "cmake.define.OPSMITH_CUDA_ARCHITECTURES=$(python tools/check_wheel.py --architectures)"
          abi3audit --strict --summary dist/*.whl
          python tools/check_wheel.py dist/*.whl
      - name: Test it
        run: |
          python -m pip install dist/*.whl -r tools/environments/newest.txt
          opsmith report --check
          python -m pytest tests/python/{kernels,inference,llm,optim,quant,evoformer}
      - name: Build a new op with the MSVC and the toolkit that opsmith finds
        run: |
          opsmith new "$RUNNER_TEMP/a folder/new_op"
          opsmith build "$RUNNER_TEMP/a folder/new_op" --arch 7.5
      - uses: actions/upload-artifact@v4
        with:
          name: windows
          path: dist/*.whl
