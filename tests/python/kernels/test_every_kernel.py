"""A few small steps that between them reach every GPU kernel of the forward pass, for tools/compute_sanitizer.sh."""

import pytest
import torch
from matrices import assert_product_with, check_product, only_on_gpu, random_matrix
from mixtures import Mixture, ServedMixture
from test_forward import Served
from test_gemm import gemm, rounding_of
from transformer import GEMMA, LLAMA, PERSISTENT_PATH, Model

GROUPED_HEADS = {**LLAMA, "heads": 4, "key_heads": 1, "head_size": 64, "width": 128}
MODELS = {
    "bfloat16": {**GROUPED_HEADS, "storage": torch.bfloat16},
    "int4": {**GROUPED_HEADS, "storage": "int4_zero_point/64", "head_size": 128, "dtype": torch.float16},
    "fp6": {**GROUPED_HEADS, "storage": "fp6_e3m2", "head_norms": True, "dtype": torch.float16},
    "gemma": {**GROUPED_HEADS, **GEMMA, "storage": torch.float16, "head_size": 256, "rotated": 64},
    "float32": {"heads": 2, "head_size": 64},
    "column_major": {"heads": 2, "head_size": 64, "storage": torch.float16, "column_major": (True,)},
    "odd": {"heads": 3, "head_size": 10},
}


@only_on_gpu
@pytest.mark.parametrize("name", MODELS)
def test_prompts_then_batches(backend, name):
    options = {"inner": 192, "sharpness": 0.5, "centred": True, **MODELS[name]}
    model = Model(backend, layers=1, persistent=False, **options)
    served = Served(model, cache_type=model.dtype, cap=30 * model.output_norms)
    served.check({0: 140, 1: 5, 2: 9}, row_count=3)
    served.check({0: 1, 1: 2} | dict.fromkeys(range(3, 20), 1))
    for batch in (1, 3, 7, 12, 20):
        served.check(dict.fromkeys(range(batch), 1))


@only_on_gpu
@pytest.mark.parametrize(("name", "batch"), [("bfloat16", 1), ("int4", 2), ("float32", 7), ("column_major", 3)])
def test_the_resident_kernel(backend, name, batch):
    """One step each, since racecheck is slow to follow it."""
    options = {"inner": 192, "sharpness": 0.5, "centred": True, **MODELS[name]}
    model = Model(backend, layers=2, persistent=True, **options)
    served = Served(model, cache_type=model.dtype)
    served.check({0: 140}, row_count=1)
    served.check(dict.fromkeys(range(batch), 1))
    assert served.path == PERSISTENT_PATH


@only_on_gpu
@pytest.mark.parametrize("name", [name for name in MODELS if name != "gemma"])
def test_experts(backend, name):
    options = {"inner": 192, "sharpness": 0.5, "centred": True, **MODELS[name]}
    model = Mixture(backend, layers=1, kinds=("shared",), experts=12, top_k=3, expert_inner=128, **options)
    served = ServedMixture(model, cache_type=model.dtype)
    served.check({0: 300} | dict.fromkeys(range(1, 20), 2))
    for batch in (1, 3, 20):
        served.check(dict.fromkeys(range(batch), 1))


@only_on_gpu
def test_a_gemv_that_converts_its_inputs_in_chunks(backend):
    check_product(backend, torch.float16, random_matrix(backend, torch.float16, 8, 16384), 4)


@only_on_gpu
@pytest.mark.parametrize(
    ("rows", "columns", "tokens"), [(20008, 64, 40), (3072, 2048, 256)], ids=["more tiles than blocks", "stream_k"]
)
def test_a_gemm_whose_blocks_have_several_tiles(backend, rows, columns, tokens):
    matrix = random_matrix(backend, torch.float16, rows, columns)
    x = torch.randn(tokens, columns, device=backend.device)
    out = gemm(backend, x, matrix, torch.float16)
    assert_product_with(out, x, matrix, rounding_of(backend, torch.float16, torch.float16))
