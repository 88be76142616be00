"""Quantized checkpoints that their formats' makers packed, with the weights that their own code decodes from them.

A packer has a `config`, and takes a matrix, [outputs, inputs], to its tensors and its decoded float32 values.
"""

import functools
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from inference.helpers import tiny_model
from safetensors.torch import save_file
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from .folders import VOCABULARY

# GPTQModel's logs, devices, worker threads and compiled kernels play no part in packing.
_UNUSED = ["logbar", "device_smi"]
_UNUSED += [f"gptqmodel.utils.{name}" for name in ("threads", "stream", "cpp", "hf", "hub", "importer")]


@functools.cache
def part_of(package, module):
    """Skips the `__init__` files that would import the package's every model, kernel and dependency."""
    for name in {"awq": ["", ".modules", ".modules.linear"], "gptqmodel": ["", ".models"]}[package]:
        if package + name not in sys.modules:
            sys.modules[package + name] = importlib.util.module_from_spec(importlib.util.find_spec(package + name))
    for name in _UNUSED:
        sys.modules.setdefault(name, mock.MagicMock())
    # It only matches names, and would have to be compiled.
    sys.modules.setdefault("pcre", re)
    with mock.patch.dict(os.environ):
        return importlib.import_module(f"{package}.{module}")


@pytest.fixture(scope="module")
def makers_packages():
    """They lie apart from the environment's packages, since peft and transformers would try to use them."""
    with mock.patch.object(sys, "path", [str(Path(sys.prefix, "makers")), *sys.path]):
        yield
    part_of.cache_clear()
    for name in [name for name in sys.modules if name.partition(".")[0] in ("awq", "gptqmodel")]:
        del sys.modules[name]


def scales_and_zeros(weight, block_rows, block_columns, largest):
    """For each block. The zero points are off centre, by so much that some are 0 and some are `largest`."""
    size = (min(block_rows, weight.shape[0]), min(block_columns, weight.shape[1]))
    reach = functional.max_pool2d(weight.abs()[None], size, ceil_mode=True)[0]
    zeros = torch.randn_like(reach).mul(largest / 5).add(largest / 2).round().clamp(0, largest)
    return reach * 2 / largest, zeros


def linear_of(weight):
    return SimpleNamespace(weight=weight, bias=None, in_features=weight.shape[1], out_features=weight.shape[0])


def order_of(columns, seed):
    return torch.randperm(columns, generator=torch.Generator().manual_seed(seed))


@dataclass
class Awq:
    group: int = 128

    @property
    def config(self):
        return {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": self.group, "zero_point": True}

    def __call__(self, weight, seed):
        scales, zeros = (each.t().contiguous() for each in scales_and_zeros(weight, 1, self.group, 15))
        steps, offsets = (each.repeat_interleave(self.group, 0).t() for each in (scales.half().float(), zeros))
        rounded = (((weight / steps).round() + offsets).clamp(0, 15) - offsets) * steps
        made = part_of("awq", "modules.linear.gemm").WQLinear_GEMM.from_linear(
            linear_of(rounded), 4, self.group, scales=scales.half().float(), zeros=zeros
        )
        decode = part_of("awq", "utils.packing_utils").dequantize_gemm
        return made.cpu().state_dict(), decode(made.qweight, made.qzeros, made.scales.float(), 4, self.group).t()


@dataclass
class Gptq:
    bits: int = 4
    group: int = 128
    format: str = "gptq"
    desc_act: bool = False
    sym: bool = False
    keys: dict = field(default_factory=dict)

    @property
    def settings(self):
        options = {"bits": self.bits, "group_size": self.group, "desc_act": self.desc_act, "sym": self.sym}
        return part_of("gptqmodel", "quantization").QuantizeConfig(**options, format=self.format)

    @property
    def config(self):
        version = importlib.metadata.version("gptqmodel")
        return self.settings.to_dict() | {"meta": {"quantizer": [f"gptqmodel:{version}"]}} | self.keys

    def __call__(self, weight, seed):
        rows, columns = weight.shape
        group = columns if self.group == -1 else self.group
        order = order_of(columns, seed) if self.desc_act else torch.arange(columns)
        scales, zeros = scales_and_zeros(weight[:, order], 1, group, 2**self.bits - 1)
        if self.sym:
            zeros.fill_(2 ** (self.bits - 1))
        made = part_of("gptqmodel", "nn_modules.qlinear.torch").TorchLinear(
            self.bits, self.group, self.sym, self.desc_act, columns, rows, register_buffers=True
        )
        made.pack_original(linear_of(weight), scales, zeros, (order.argsort() // group).int())
        formats = part_of("gptqmodel", "utils.model")
        if self.format == "gptq":
            formats.convert_gptq_v2_to_v1_format_module(made, self.settings)
        tensors = {name: getattr(made, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}
        if self.format == "gptq":
            formats.convert_gptq_v1_to_v2_format_module(made, self.bits, torch.int32)
        made.scales = made.scales.float()
        return tensors, made.dequantize_weight().t()


class AutoGptq(Gptq):
    """It is no longer maintained, and differs only in these: a bias always, and 1 taken from each zero point alone."""

    @property
    def config(self):
        return {"quant_method": "gptq", "bits": 4, "group_size": self.group, "desc_act": self.desc_act, "sym": False}

    def __call__(self, weight, seed):
        tensors, decoded = Gptq(4, self.group, "gptq_v2", self.desc_act)(weight, seed)
        nibbles = [((tensors["qzeros"] >> shift) - 1 & 15) << shift for shift in range(0, 32, 4)]
        return tensors | {"qzeros": sum(nibbles), "bias": torch.zeros(len(weight)).half()}, decoded


class Compressed:
    """compressed-tensors. The keywords are those of its QuantizationArgs."""

    def __init__(self, format, scale_type=torch.bfloat16, activations=None, **weights):
        self.format, self.scale_type, self.activations, self.weights = format, scale_type, activations, weights

    @property
    def scheme(self):
        from compressed_tensors.quantization import QuantizationScheme

        return QuantizationScheme(
            targets=["Linear"], weights=self.weights, input_activations=self.activations, format=self.format
        )

    @property
    def config(self):
        from compressed_tensors.quantization import QuantizationConfig

        options = {"format": self.format, "quantization_status": "compressed", "ignore": ["lm_head"]}
        return QuantizationConfig(config_groups={"group_0": self.scheme}, **options).model_dump(mode="json")

    def __call__(self, weight, seed):
        from compressed_tensors.compressors import BaseCompressor

        scheme, (rows, columns) = self.scheme, weight.shape
        args = scheme.weights
        blocks = {"tensor": (rows, columns), "channel": (1, columns), "group": (1, args.group_size)}
        largest = 2 * 448 if args.type == "float" else 2**args.num_bits - 1
        scales, zeros = scales_and_zeros(weight, *(args.block_structure or blocks[args.strategy]), largest)
        state = {"weight_scale": scales.to(self.scale_type)}
        if not args.symmetric:
            state["weight_zero_point"] = (zeros - 2 ** (args.num_bits - 1)).to(torch.int8)
        if args.strategy == "tensor":
            state = {name: each.view(1) for name, each in state.items()}
        compressor = BaseCompressor.get_value_from_registry(self.format)
        tensors = compressor.compress(state | {"weight": weight}, scheme)
        decoded = compressor.decompress(tensors | {"weight_scale": tensors["weight_scale"].float()}, scheme)["weight"]
        return tensors | ({"input_scale": torch.ones(1)} if self.activations else {}), decoded


class CompressedInOrder(Compressed):
    """With actorder="group", which its newest version no longer writes."""

    @property
    def config(self):
        config = super().config
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        return config

    def __call__(self, weight, seed):
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

        order = order_of(weight.shape[1], seed)
        tensors, decoded = super().__call__(weight[:, order], seed)
        places = order.argsort()
        tensors["weight_packed"] = pack_to_int32(
            unpack_from_int32(tensors["weight_packed"], 4, weight.shape)[:, places], 4
        )
        return tensors | {"weight_g_idx": (places // self.weights["group_size"]).int()}, decoded[:, places]


@dataclass
class Fp8:
    """transformers' own, which is also Qwen's and DeepSeek's."""

    block: tuple | None = (128, 128)

    @property
    def settings(self):
        from transformers import FineGrainedFP8Config

        return FineGrainedFP8Config(weight_block_size=self.block)

    @property
    def config(self):
        return self.settings.to_dict()

    def __call__(self, weight, seed):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

        quantizer = SimpleNamespace(quantization_config=self.settings)
        tensors = Fp8Quantize(quantizer).convert({"weight": weight})
        return tensors, Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), torch.float32)


# In real checkpoints, matrices that share an input share an order.
_SHARES_ORDER_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


@torch.no_grad()
def save_packed(folder, packer, family="Qwen2", others=None, config=None, **options):
    """Returns a stock model with the decoded weights.

    `others` maps the ends of modules' names to another packer, or to None for floats.
    """
    torch.manual_seed(0)
    sizes = (
        {"n_embd": 128, "n_layer": 2}
        if family == "GPT2"
        else {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 384}
    )
    model = tiny_model("cpu", family=family, **{"vocab_size": VOCABULARY, **sizes, **options})
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    for name, module in model.named_modules():
        usual = packer if isinstance(module, torch.nn.Linear | Conv1D) and name != "lm_head" else None
        if (own := next((each for end, each in (others or {}).items() if name.endswith(end)), usual)) is None:
            continue
        weight = module.weight.t() if isinstance(module, Conv1D) else module.weight
        parent, _, last = name.rpartition(".")
        packed, decoded = own(weight.detach().contiguous(), sum((parent + _SHARES_ORDER_WITH.get(last, last)).encode()))
        tensors.pop(f"{name}.weight", None)
        tensors = {f"{name}.{suffix}": each.contiguous() for suffix, each in packed.items()} | tensors
        weight.copy_(decoded)
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"quantization_config": config or packer.config}))
    return model
