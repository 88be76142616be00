"""What a builder's `load()` returns."""

import importlib
from typing import Any


def _implementation(op: str) -> object:
    if op in ("fp_quantizer", "quantizer"):
        return importlib.import_module(f"opsmith.quant.deepspeed_{op}")
    if op in ("inference_core_ops", "ragged_device_ops", "ragged_ops", "cutlass_ops"):
        return importlib.import_module(f"opsmith.deepspeed.fastgen.{op}")
    if op == "cpu_adam":
        from opsmith.deepspeed.cpu_adam import CpuAdam

        return CpuAdam()
    return importlib.import_module(f"opsmith.deepspeed.{op}")


class OpModule:
    """The functions of DeepSpeed's op of this name. Nothing is imported or loaded until one is asked for."""

    def __init__(self, op: str) -> None:
        self.__name__ = op

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        known = vars(self)
        if "_functions" not in known:
            known.setdefault("_functions", _implementation(self.__name__))
        if not hasattr(known["_functions"], name):
            raise AttributeError(
                f"opsmith's {self.__name__} has no function {name}\n"
                "  fix: run `opsmith disable`, and do not call opsmith.deepspeed.enable(), to get DeepSpeed's own op"
            )
        known[name] = getattr(known["_functions"], name)
        return known[name]
