"""Has an unmodified DeepSpeed hand out our builders, and report their state."""

import functools
import importlib
import os
import re
import shutil
import sys
from types import ModuleType
from typing import Any

from opsmith.deepspeed import probes, standin
from opsmith.deepspeed.op_module import OpModule
from opsmith.deepspeed.status import LazyBool, Status, status_of

_module_of = functools.cache(OpModule)


class Builder:
    """As much of DeepSpeed's `OpBuilder` as those who use an op call."""

    NAME: str
    FOLDER: str
    OP = "optimizer"
    # Most versions probe every op while they are imported. That must not wait for a report, so until `take_over`
    # replaces those answers, they are yes.
    deepspeed_is_imported = False

    def __init__(self) -> None:
        self.name = self.NAME

    def absolute_name(self) -> str:
        return f"deepspeed.ops.{self.FOLDER}.{self.NAME}_op"

    def _status(self) -> Status:
        on_cpu = self.NAME.startswith("cpu_") or self.OP == "async_io"
        return status_of(self.OP, "cpu" if on_cpu else _accelerator()._name)

    def is_installed(self) -> bool:
        return self._status().status == "ready"

    def is_compatible(self, verbose: bool = False) -> bool:
        if not self.deepspeed_is_imported and not standin.is_imported():
            return True
        status, reason, fix = self._status()
        if verbose and status == "unavailable":
            print(f" [WARNING] opsmith cannot build {self.NAME}: {reason}" + (f"\n  fix: {fix}" if fix else ""))
        return status != "unavailable"

    def load(self, verbose: bool = False) -> Any:
        return _module_of(self.NAME)

    jit_load = load


class CPUAdamBuilder(Builder):
    NAME, FOLDER = "cpu_adam", "adam"


class FusedAdamBuilder(Builder):
    NAME, FOLDER = "fused_adam", "adam"


class CPULionBuilder(Builder):
    NAME, FOLDER = "cpu_lion", "lion"


class FusedLionBuilder(Builder):
    NAME, FOLDER = "fused_lion", "lion"


class FusedLambBuilder(Builder):
    NAME, FOLDER = "fused_lamb", "lamb"


class CPUAdagradBuilder(Builder):
    NAME, FOLDER = "cpu_adagrad", "adagrad"


class AsyncIOBuilder(Builder):
    NAME, FOLDER, OP = "async_io", "aio", "async_io"


class PinMemoryBuilder(Builder):
    NAME, FOLDER, OP = "pin_memory", "pin_memory", "async_io"


class UtilsBuilder(Builder):
    NAME, FOLDER, OP = "utils", "utils", "async_io"


class QuantizerBuilder(Builder):
    NAME = FOLDER = OP = "quantizer"


class FPQuantizerBuilder(Builder):
    NAME = FOLDER = OP = "fp_quantizer"

    @staticmethod
    def get_default_quant_dtype() -> Any:
        import torch

        return torch.uint8

    @staticmethod
    def get_quant_range(q_bits: int | None = None) -> float:
        ranges: dict[int | None, float] = {4: 6.0, 6: 28.0, 8: 480.0, 12: 510.0}
        if q_bits not in ranges:
            raise ValueError(f"no format has {q_bits} bits\n  fix: set q_bits to 4, 6, 8 or 12")
        return ranges[q_bits]


class EvoformerAttnBuilder(Builder):
    NAME = OP = "evoformer_attn"
    FOLDER = "deepspeed4science"


class _FastGenBuilder(Builder):
    OP = "transformer_inference"

    def absolute_name(self) -> str:
        return f"deepspeed.inference.v2.kernels.{self.NAME}"


class InferenceCoreBuilder(_FastGenBuilder):
    NAME = "inference_core_ops"


class RaggedOpsBuilder(_FastGenBuilder):
    NAME = "ragged_device_ops"


class RaggedUtilsBuilder(_FastGenBuilder):
    NAME = "ragged_ops"


class InferenceCutlassBuilder(_FastGenBuilder):
    NAME = "cutlass_ops"


def _accelerator() -> Any:
    return importlib.import_module("deepspeed.accelerator").get_accelerator()


def _loaded_ops() -> Any:
    return importlib.import_module("deepspeed.ops.op_builder.builder").OpBuilder._loaded_ops


def _is_too_old() -> bool:
    """The ops follow DeepSpeed from 0.14 on. Earlier versions, which speech programs pin, keep their own."""
    try:
        version = importlib.import_module("deepspeed.git_version_info_installed").version
    except ModuleNotFoundError:  # a checkout that was never installed
        return False
    return [int(number) for number in re.findall(r"\d+", version)[:2]] < [0, 14]


def _builders_for(accelerator: Any) -> dict[str, type[Builder]]:
    import torch

    if accelerator._name not in ("cpu", "cuda"):
        return {}
    builders: list[type[Builder]] = [CPUAdamBuilder, CPULionBuilder, CPUAdagradBuilder]
    builders += [AsyncIOBuilder, PinMemoryBuilder, UtilsBuilder]
    # DeepSpeed calls AMD's GPUs cuda too.
    if accelerator._name == "cpu" or not torch.version.hip:
        builders += [FusedAdamBuilder, FusedLambBuilder, FusedLionBuilder, QuantizerBuilder, FPQuantizerBuilder]
        builders += [EvoformerAttnBuilder]
        builders += [InferenceCoreBuilder, RaggedOpsBuilder, RaggedUtilsBuilder, InferenceCutlassBuilder]
    return {builder.__name__: builder for builder in builders}


def take_over_accelerator(module: ModuleType) -> None:
    if _is_too_old():
        return
    accelerator = getattr(module, "CPU_Accelerator", None) or module.CUDA_Accelerator
    get_theirs, create_theirs = accelerator.get_op_builder, accelerator.create_op_builder

    @functools.wraps(get_theirs)
    def get_op_builder(self: Any, class_name: str) -> Any:
        return _builders_for(self).get(class_name) or get_theirs(self, class_name)

    @functools.wraps(create_theirs)
    def create_op_builder(self: Any, class_name: str) -> Any:
        if ours := _builders_for(self).get(class_name):
            return ours()
        if (theirs := create_theirs(self, class_name)) is not None:
            probes.tame(theirs)
        return theirs

    accelerator.get_op_builder, accelerator.create_op_builder = get_op_builder, create_op_builder


def take_over_fastgen(module: ModuleType) -> None:
    if _is_too_old() or RaggedOpsBuilder.__name__ not in _builders_for(accelerator := _accelerator()):
        return
    from opsmith.deepspeed.fastgen import limits, mending, patching

    package = patching.Package(module)
    mending.mend(package)
    limits.lift(package, accelerator)


def _rebind(builders: dict[str, type[Builder]]) -> None:
    """Reaches the modules that took a builder before `enable()`. Those that define builders keep theirs."""
    for name, module in list(sys.modules.items()):
        if module and name.startswith("deepspeed.") and not name.startswith("deepspeed.ops.op_builder."):
            for class_name in builders.keys() & vars(module).keys():
                setattr(module, class_name, builders[class_name])


def _can_compile() -> bool:
    compiler = os.environ.get("CXX", "").split() or ["c++"]
    return bool(shutil.which(compiler[0]) and shutil.which("ninja"))


def take_over(deepspeed: ModuleType) -> None:
    if _is_too_old():
        return
    Builder.deepspeed_is_imported = True
    accelerator = _accelerator()
    if not (builders := _builders_for(accelerator)):
        return
    loaded_ops = _loaded_ops()
    all_ops = importlib.import_module("deepspeed.ops.op_builder.all_ops").ALL_OPS
    info: Any = deepspeed.git_version_info
    installed = info.installed_ops
    # The newest versions fill this from ALL_OPS on first use, which takes seconds and so is not provoked.
    compatible = vars(deepspeed.ops).get("__compatible_ops__", {})

    # What was installed for another accelerator does not count, and would hide ours from ds_report.
    if getattr(info, "accelerator_name", accelerator._name) != accelerator._name:
        installed.update(dict.fromkeys(installed, False))
        for module in filter(None, (info, sys.modules.get("deepspeed.env_report"))):
            vars(module)["accelerator_name"] = accelerator._name
    for builder in builders.values():
        all_ops[builder.NAME] = ours = builder()
        compatible[builder.NAME] = LazyBool(ours.is_compatible)
        # DeepSpeed's gds links to the symbols of its own pin_memory, so its own builder must still compile that.
        if builder is not PinMemoryBuilder:
            # Whoever holds one of DeepSpeed's own builders gets our module from here.
            loaded_ops[builder.NAME], installed[builder.NAME] = ours.load(), LazyBool(ours.is_installed)
    if gds := all_ops.get("gds"):
        probes.tame(gds)
    _rebind(builders)

    # On the CPU, init_distributed compiles this shortcut for all-reduce if it is called compatible. Else gloo serves.
    shortcut = all_ops.get("deepspeed_shm_comm")
    if shortcut and not installed.get(shortcut.name) and not _can_compile():
        shortcut.is_compatible = lambda verbose=False: False
        compatible[shortcut.name] = False
