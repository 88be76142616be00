"""The real package's `init_inference` is shared out between our engine and its own."""

from pathlib import Path

import pytest
from running import python


@pytest.mark.parametrize("when", ["before", "after"])
def test_only_kernel_injection_into_gpt2_comes_to_us(when):
    python(Path(__file__).with_name("use_init_inference.py"), when)
