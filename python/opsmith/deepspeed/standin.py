"""What `import deepspeed` gives where DeepSpeed is not installed.

`importlib.util.find_spec` and `importlib.metadata` see it, so it also holds what libraries import and call on every
run once they have seen DeepSpeed. Whatever would really use ZeRO raises an error that asks for the real package.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

# The release whose interface this follows.
VERSION = "0.19.6+opsmith"


def _needs_deepspeed(what: str) -> str:
    return (
        f"{what} needs the real DeepSpeed package, but `deepspeed` here is opsmith's stand-in, which has only "
        "init_inference for GPT-2, Llama, Mistral and Qwen models, ops.adam, ops.lamb, ops.aio, ops.fp_quantizer and "
        "ops.deepspeed4science"
        "\n  fix: pip install deepspeed"
    )


def init_inference(model: Any, config: Any = None, **kwargs: Any) -> Any:
    """Takes DeepSpeed's arguments, and returns opsmith's engine."""
    from opsmith.deepspeed.inference import serve

    def refuse(obstacle: str) -> NoReturn:
        raise NotImplementedError(_needs_deepspeed(f"init_inference {obstacle}"))

    return serve(model, config, kwargs, refuse)


def _never() -> bool:
    """Nothing can initialize DeepSpeed's communication or configure its activation checkpointing here."""
    return False


def _placeholders(*names: str) -> dict[str, type]:
    """Classes that can be imported, registered and given to `isinstance`, but raise when they are called."""

    def refuse(cls: type, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(_needs_deepspeed(cls.__name__))

    return {name: type(name, (), {"__new__": refuse, "__module__": __name__}) for name in names}


def _ours(file: str, *names: str) -> dict[str, Any]:
    return {name: getattr(importlib.import_module(f"opsmith.deepspeed.{file}"), name) for name in names}


# accelerate unwraps every model with isinstance(model, DeepSpeedEngine).
ENGINE = _placeholders("DeepSpeedEngine")
# Each module's contents. They are made at its import, since some need torch.
_MODULES: dict[str, Callable[[], dict[str, Any]]] = {
    "deepspeed": lambda: {"__version__": VERSION, "init_inference": init_inference, **ENGINE},
    "deepspeed.ops": dict,
    "deepspeed.ops.adam": lambda: _ours("standin_adam", "DeepSpeedCPUAdam", "FusedAdam"),
    "deepspeed.ops.adam.cpu_adam": lambda: _ours("standin_adam", "DeepSpeedCPUAdam"),
    "deepspeed.ops.adam.fused_adam": lambda: _ours("standin_adam", "FusedAdam"),
    "deepspeed.ops.fp_quantizer": lambda: _ours("standin_quantizer", "FP_Quantize"),
    "deepspeed.ops.lamb": lambda: _ours("standin_lamb", "FusedLamb"),
    "deepspeed.ops.lamb.fused_lamb": lambda: _ours("standin_lamb", "FusedLamb"),
    "deepspeed.ops.aio": lambda: _ours("builders", "AsyncIOBuilder"),
    "deepspeed.ops.op_builder": lambda: _ours("builders", "AsyncIOBuilder", "PinMemoryBuilder", "UtilsBuilder"),
    "deepspeed.runtime": dict,
    "deepspeed.runtime.engine": lambda: ENGINE,
    "deepspeed.ops.deepspeed4science": lambda: _ours("evoformer_attn", "DS4Sci_EvoformerAttention"),
    # OpenFold3 imports this, and calls it only if checkpointing is configured.
    "deepspeed.runtime.activation_checkpointing": dict,
    "deepspeed.runtime.activation_checkpointing.checkpointing": lambda: _placeholders("non_reentrant_checkpoint"),
    # OpenFold and the models derived from it ask these in every forward pass.
    "deepspeed.checkpointing": lambda: {"is_configured": _never},
    "deepspeed.comm": lambda: {"is_initialized": _never},
    "deepspeed.comm.comm": lambda: {"is_initialized": _never},
    "deepspeed.utils": lambda: {"is_initialized": _never},
    # Lightning's utilities.deepspeed imports these.
    "deepspeed.utils.zero_to_fp32": lambda: _placeholders(
        "get_fp32_state_dict_from_zero_checkpoint", "get_model_state_file", "get_optim_files"
    ),
    # MMEngine registers these at its import.
    "deepspeed.runtime.fp16": dict,
    "deepspeed.runtime.fp16.onebit": lambda: _placeholders("OnebitAdam", "OnebitLamb", "ZeroOneAdam"),
}
# The ways into DeepSpeed's training. Importing one raises an error that asks for the real package; `from a import b`
# counts, since Python tries `a.b` as a module. A finder cannot tell an import from `find_spec`, so the optional parts
# that programs probe for, such as ops.sparse_attention, must stay off this list: they are simply not found.
_REFUSED = {
    "deepspeed": "initialize init_distributed add_config_arguments get_accelerator zero accelerator checkpoint "
    "env_report inference launcher module_inject moe pipe profiling DeepSpeedConfig InferenceEngine PipelineEngine "
    "PipelineModule",
    "deepspeed.comm": "init_distributed",
    "deepspeed.ops": "adagrad lion transformer",
    "deepspeed.ops.op_builder": "CPUAdagradBuilder CPUAdamBuilder CPULionBuilder FusedAdamBuilder FusedLambBuilder "
    "FusedLionBuilder GDSBuilder",
    "deepspeed.runtime": "base_optimizer config lr_schedules pipe utils zero",
    "deepspeed.runtime.activation_checkpointing.checkpointing": "checkpoint configure",
    "deepspeed.utils": "groups logger logging safe_get_full_fp32_param safe_get_full_grad set_z3_leaf_modules",
    "deepspeed.utils.zero_to_fp32": "convert_zero_checkpoint_to_fp32_state_dict load_state_dict_from_zero_checkpoint",
}


def _attribute(module: str, name: str) -> ModuleType:
    """DeepSpeed imports its submodules itself, so `deepspeed.ops.adam` must work after a bare `import deepspeed`."""
    if f"{module}.{name}" not in _MODULES:
        raise AttributeError(_needs_deepspeed(f"{module}.{name}"))
    return importlib.import_module(f"{module}.{name}")


class _Loader:
    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """The default module will do."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        name = module.__name__
        if name not in _MODULES:
            # Under the submodule's own name, `from deepspeed import initialize` would swallow the message.
            raise ModuleNotFoundError(_needs_deepspeed(name), name="deepspeed")
        vars(module).update(_MODULES[name](), __getattr__=functools.partial(_attribute, name))

    @staticmethod
    def get_resource_reader(name: str) -> Any:
        """Lets `importlib.resources` read the files in the user's folder."""
        from importlib.readers import NamespaceReader

        folders = sys.modules[name].__path__
        return NamespaceReader(folders) if folders else None


def find_spec(name: str, folder: ModuleSpec | None = None) -> ModuleSpec | None:
    """`folder` is the user's folder of this name that has no __init__.py, if there is one.

    It may hold modules, or only configurations beside a program that calls `init_inference`. So it becomes the
    `__path__` of the stand-in's module, where Python looks first for each submodule.
    """
    parent, _, child = name.rpartition(".")
    if name not in _MODULES and (folder or child not in _REFUSED.get(parent, "").split()):
        return folder
    loader: Any = _Loader
    spec = ModuleSpec(name, loader, origin=__file__)
    spec.has_location = True
    spec.submodule_search_locations = folder.submodule_search_locations if folder else []
    return spec


def is_imported() -> bool:
    return getattr(sys.modules.get("deepspeed"), "__loader__", None) is _Loader


def is_in_use() -> bool:
    """Whether `import deepspeed` gives the stand-in, or would."""
    if "deepspeed" in sys.modules:
        return is_imported()
    return getattr(importlib.util.find_spec("deepspeed"), "loader", None) is _Loader
