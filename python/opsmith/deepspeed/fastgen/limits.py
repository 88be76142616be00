"""Lifts the limits that FastGen's Python sets for the sake of DeepSpeed's own kernels."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from opsmith.deepspeed.fastgen.patching import Except, Package, wrap, wrapped
from opsmith.deepspeed.op_module import OpModule

Call = Callable[..., Any]

_ANY_SIZE = range(1, sys.maxsize)
# Each of these classes only checks the argument.
_CHECKED_SIZES = {
    "BlockedFlashAttn": "head_size",
    "CUDABiasActivation": "channels",
    "CUDAFPLNBase": "channels",
    "CUDAGatedActivation": "channels",
    "CUDARMSNormBase": "channels",
    "MoEGather": "channels",
    "MoEScatter": "channels",
    "RaggedEmbeddingKernel": "embed_dim",
    "RaggedLogitsGather": "model_dim",
}


def _with_usual_size(parameter: str, original: Call, *arguments: Any, **options: Any) -> None:
    call = inspect.signature(original).bind(*arguments, **options)
    call.arguments[parameter] = 64
    original(*call.args, **call.kwargs)


def _shard_endpoints(original: Call, size: int, shard_rank: int, num_shards: int, *rest: Any, **options: Any) -> Any:
    return (0, size) if num_shards == 1 else original(size, shard_rank, num_shards, *rest, **options)


def _lift_sizes(package: Package) -> None:
    for name in ("BlockedRotaryEmbeddings", "BlockedTrainedRotaryEmbeddings", "LinearBlockedKVCopy"):
        package[name].supported_head_sizes = package[name].supported_q_ratios = _ANY_SIZE
    for name, parameter in _CHECKED_SIZES.items():
        wrap(package[name], "__init__", functools.partial(_with_usual_size, parameter))
    package.replace("get_shard_endpoints", wrapped(package["get_shard_endpoints"], _shard_endpoints))
    experts = package["DSMultiGemmMoE"]
    supports = experts.supports_config
    experts.supports_config = staticmethod(lambda config: supports(Except(config, top_k=1)))


def _lift_cards(package: Package) -> None:
    # A block keeps its size, since users may give the cache's in blocks. Our attention has no use for the queries'.
    package.replace("get_kv_block_size", lambda head_size: 128 if head_size <= 64 else 64)
    package.replace("get_q_block_size", lambda head_size: 128)


def _lift_fp6(package: Package) -> None:
    core = OpModule("inference_core_ops")

    def instantiate_linear(original: Call, linear_config: Any, engine_config: Any) -> Any:
        if engine_config.quantization.quantization_mode != "wf6af16":
            return original(linear_config, engine_config)
        bundle = package["ConfigBundle"](name="quantized_wf6af16_linear", config=linear_config)
        return package["DSLinearRegistry"].instantiate_config(bundle)

    def multiply(self: Any, out: Any, x: Any, codes: Any, second_part: Any, scales: Any, *sizes: int) -> None:
        self.kernel(out, x, codes, second_part, scales, None, *sizes, 1)

    package.replace("instantiate_linear", wrapped(package["instantiate_linear"], instantiate_linear))
    package.replace("fp_quantize", lambda *arguments, **options: core.round_to_fp6(*arguments, **options))
    package["CUDAWf6Af16Linear"].__call__ = multiply


def _allow_the_cpu(package: Package, accelerator: Any) -> None:
    """FastGen gives torch the accelerator's `current_device()`, which on the CPU is a rank."""
    with_device = Except(accelerator, current_device=lambda: "cpu")
    package.replace("get_accelerator", lambda: with_device)

    def arange(*arguments: Any, pin_memory: bool = False, **options: Any) -> Any:
        return torch.arange(*arguments, **options)

    vars(sys.modules[package["BlockedAllocator"].__module__])["torch"] = Except(torch, arange=arange)


def lift(package: Package, accelerator: Any) -> None:
    _lift_cards(package)
    if accelerator._name == "cpu":
        _allow_the_cpu(package, accelerator)
    _lift_sizes(package)
    _lift_fp6(package)
