"""The lint of the layers must notice each kind of breach."""

import subprocess
import sys
from pathlib import Path

import pytest

SOUND = {
    "src/os/text.hpp": "",
    "src/build/plan.hpp": '#include "base/text.hpp"',
    "ops/common/simd.hpp": "",
    "ops/one/op.hpp": '#include "common/simd.hpp"',
    "python/opsmith/a.py": "from opsmith import b",
    "python/opsmith/b.py": "import torch\nif TYPE_CHECKING:\n    import opsmith.a",
}


@pytest.mark.parametrize(
    ("file", "text", "complaint"),
    [
        ("src/cli/main.cpp", '#include "base/text.hpp"', ""),
        ("src/runtime/x.cpp", '#include "build/plan.hpp"', "src/runtime may not use src/build"),
        ("src/new/x.cpp", "", "src/new has no place"),
        ("ops/one/x.cu", '#include "../../src/os/text.hpp"', "ops/one may not use src/os"),
        ("ops/common/x.cuh", "#include <one/op.hpp>", "ops/common may not use ops/one"),
        ("python/opsmith/b.py", "def late():\n    from .a import name", "a circle of imports"),
        ("python/opsmith/llm/__init__.py", "import opsmith.a", "opsmith.llm imports torch"),
    ],
)
def test_a_breach_is_named(tmp_path, file, text, complaint):
    for name, content in (SOUND | {file: text}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    program = Path(__file__).parents[2] / "tools" / "layers.py"
    result = subprocess.run([sys.executable, program, tmp_path], capture_output=True, text=True)
    assert result.returncode == bool(complaint)
    assert complaint in result.stderr
