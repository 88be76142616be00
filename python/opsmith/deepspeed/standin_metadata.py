"""The stand-in's entry in `importlib.metadata`."""

import os
from importlib.metadata import Distribution
from pathlib import Path

from opsmith.deepspeed import standin

_FILES = {
    "METADATA": f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {standin.VERSION}\n"
    "Summary: opsmith's stand-in for DeepSpeed: init_inference and some of its ops, without ZeRO\n",
    "top_level.txt": "deepspeed\n",
}


class _StandinDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


def distributions() -> list[Distribution]:
    return [_StandinDistribution()] if standin.is_in_use() else []
