"""Steps of a few decoding tokens through weights in whole multiples of 64, which a GPU runs as one resident kernel.

On a GPU each also runs on the general path. `Model.step` asserts which path ran.
"""

import instruction_sets
import pytest
import torch
from matrices import COMPACT, GROUPED, STORAGES, TYPES
from transformer import ACTIVATIONS, LLAMA, MASKS, Model

pytestmark = pytest.mark.usefixtures("one_thread")

GPU_PATHS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda_general")]
only_on_gpu = pytest.mark.parametrize("backend", GPU_PATHS, indirect=True)
everywhere = pytest.mark.parametrize("backend", [*instruction_sets.COMPILED, *GPU_PATHS], indirect=True)

PASTS = [0, 1, 200, 700, 5000]
FAMILIES = {
    "gpt2": {},
    "llama": LLAMA | {"key_heads": 2},
    "qwen2": LLAMA | {"key_heads": 1, "biases": True},
    "qwen3": LLAMA | {"key_heads": 2, "head_norms": True},
    "layer_norm_and_gate": {"gated": True, "head_norms": True, "biases": False, "dtype": torch.float32},
    "rms_norm_and_one_qkv": {"rms": True, "rotary": True, "key_heads": 2, "dtype": torch.float16},
}
MODELS = {
    "smollm2_135m": LLAMA | {"heads": 9, "head_size": 64, "key_heads": 3, "inner": 1536, "layers": 30},
    "qwen2_500m": LLAMA | {"heads": 14, "head_size": 64, "key_heads": 2, "inner": 4864, "biases": True},
    "qwen3_600m": FAMILIES["qwen3"] | {"heads": 16, "head_size": 128, "key_heads": 8, "width": 1024, "inner": 3072},
    "llama_1b": LLAMA | {"heads": 32, "head_size": 64, "key_heads": 8, "inner": 8192},
    "llama_8b": LLAMA | {"heads": 32, "head_size": 128, "key_heads": 8, "inner": 14336},
    "llama_70b": LLAMA | {"heads": 64, "head_size": 128, "key_heads": 8, "inner": 28672, "layers": 1},
    "xtts": {"heads": 16, "head_size": 64, "inner": 4096, "layers": 3},
    "gpt2_xl": {"heads": 25, "head_size": 64, "inner": 6400},
}


def small(backend, storage=torch.bfloat16, family="llama", **options):
    shape = {"heads": 4, "head_size": 64, "width": 192, "inner": 320}
    return Model(backend, storage=storage, persistent=True, **(shape | FAMILIES[family] | options))


@everywhere
@pytest.mark.parametrize("storage", COMPACT, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_storage_in_every_family(backend, storage, family):
    model = small(backend, storage, family)
    for past in (0, 200):
        model.check_random(1, 1, past, cache_type=model.dtype)


@everywhere
@pytest.mark.parametrize("cache_type", TYPES, ids=str)
@pytest.mark.parametrize(("head_size", "group"), [(64, 7), (80, 4), (96, 3), (128, 8), (256, 1)])
def test_heads_and_pasts(backend, cache_type, head_size, group):
    key_heads = 2 if group * head_size % 64 else 1
    shape = {"heads": group * key_heads, "key_heads": key_heads, "head_size": head_size}
    model = small(backend, family="qwen3", width=64, inner=64, layers=1, **shape)
    for past in PASTS if backend.device == "cuda" else PASTS[:-1]:
        model.check_random(1, 1, past, cache_type=cache_type)


@only_on_gpu
@pytest.mark.parametrize("head_size", [64, 80, 96, 128, 256])
@pytest.mark.parametrize("group", [1, 3, 4, 7, 8])
def test_every_head_size_in_every_group(backend, head_size, group):
    model = small(backend, torch.float16, "qwen3", heads=4 * group, key_heads=4, head_size=head_size)
    for past in PASTS:
        model.check_random(1, 1, past, cache_type=torch.float16)


@only_on_gpu
@pytest.mark.parametrize("storage", [*STORAGES, *GROUPED[:2]], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_real_shapes(backend, storage, name):
    model = Model(backend, storage=storage, persistent=True, **MODELS[name])
    for past in PASTS:
        model.check_random(1, 1, past, cache_type=model.dtype)
    if model.width <= 2048:
        model.check_random(2, 1, 300, cache_type=model.dtype)


@only_on_gpu
@pytest.mark.parametrize("storage", [*STORAGES, *GROUPED], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_every_batch_size(backend, storage, family):
    model = small(backend, storage, family, head_size=32, heads=6, **({} if family == "gpt2" else {"key_heads": 6}))
    for sequences in range(1, 10):
        model.check_random(sequences, 1, 90 * sequences, model.mask(torch.bool, sequences, 1, 90 * sequences))


@only_on_gpu
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", ["xtts", "gpt2_xl", "qwen3_600m"])
def test_column_major_weights(backend, dtype, name):
    model = Model(backend, storage=dtype, persistent=True, column_major=(True,), **MODELS[name])
    for sequences in (1, 2, 3):
        model.check_random(sequences, 1, 70, cache_type=dtype)


@only_on_gpu
@pytest.mark.parametrize("sequences", [1, 2])
def test_32768_positions(backend, sequences):
    model = Model(backend, storage=torch.bfloat16, persistent=True, **MODELS["qwen3_600m"])
    model.check_random(sequences, 1, 32767, cache_type=torch.bfloat16)


@everywhere
@pytest.mark.parametrize("layers", [1, 17, 70])
def test_any_number_of_layers(backend, layers):
    small(backend, heads=1, key_heads=1, width=64, inner=64, layers=layers).check_random(1, 1, 9)


@everywhere
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_activations(backend, activation, family):
    small(backend, family=family, activation=activation, layers=1).check_random(1, 1, 3)


@everywhere
@pytest.mark.parametrize("kind", [None, *MASKS], ids=str)
def test_windows_under_each_mask(backend, kind):
    model = small(backend, width=64, inner=64, layers=6, windows=(0, 1, 200, 201, 650, 4096))
    for past in PASTS if backend.device == "cuda" else PASTS[:-1]:
        model.check_random(1, 1, past, kind and model.mask(kind, 1, 1, past), torch.bfloat16)


@everywhere
@pytest.mark.parametrize("kind", MASKS, ids=str)
@pytest.mark.parametrize("hidden", [slice(None), slice(690), slice(5, None)], ids=["all", "old", "new"])
def test_masks_that_hide_long_runs(backend, kind, hidden):
    model = small(backend, layers=1)
    mask = model.mask(kind, 1, 1, 700)
    mask[..., hidden] = -torch.inf if kind == torch.float32 else 0
    model.check_random(1, 1, 700, mask)


@everywhere
@pytest.mark.parametrize("storage", [torch.float16, "int4"], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_streams_with_outliers_and_offsets(backend, storage, family):
    model = small(backend, storage, family)
    x = model.tokens()
    outlier = x.clone()
    outlier[..., 0] = 1e5
    for each in (x + 30, x * 1e-6, x * 0, outlier):
        model.check(each, model.cache(1, 5, 1), 5)


@everywhere
@pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
@pytest.mark.parametrize("keep_inputs", [False, True])
def test_16_bit_inputs_and_outputs(backend, dtype, keep_inputs):
    model = small(backend)
    x, cache = model.tokens().to(dtype), model.cache(1, 20, 1)
    model.check(x.float(), cache, 20)
    wide_out, wide_inputs = model.step(x.float(), cache, 20)
    out, inputs = model.step(x, cache, 20, keep_inputs=keep_inputs)
    torch.testing.assert_close(out, wide_out.to(dtype))
    torch.testing.assert_close(inputs, wide_inputs.to(dtype) if keep_inputs else None)


@everywhere
@pytest.mark.parametrize("storage", [torch.bfloat16, "int8"], ids=str)
@pytest.mark.parametrize("past", [3, 700])
def test_steps_repeat_bit_for_bit(backend, storage, past):
    model = small(backend, storage, layers=4)
    x, cache, workspace = model.tokens(), model.cache(1, past, 1, torch.bfloat16), model.workspace(1)
    outputs = [model.step(x, cache, past, workspace=workspace)[0] for _ in range(20)]
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@everywhere
@pytest.mark.parametrize("filling", [0, -1, 1, 0x7F800000])
def test_one_workspace_serves_any_steps_whatever_it_held(backend, filling):
    models = [small(backend, layers=1), small(backend, "int4", "gpt2")]
    workspace = max((model.workspace(3) for model in models), key=len)
    workspace.view(torch.int32).fill_(filling)
    for which, sequences, past in [(0, 1, 3), (0, 1, 4), (0, 1, 700), (0, 3, 9), (0, 1, 5), (1, 1, 5), (0, 1, 0)]:
        model = models[which]
        model.check(model.tokens(sequences), model.cache(sequences, past, 2), past, workspace=workspace)


@everywhere
@pytest.mark.parametrize("storage", [torch.float16, "fp8_e4m3"], ids=str)
@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, -1, 0x7F800000], ids=hex)
def test_a_nan_or_infinity_gives_nan_and_the_next_step_is_sound(backend, storage, bits):
    model = small(backend, storage)
    x, workspace = model.tokens(), model.workspace(1)
    x.view(torch.int32)[..., 70] = bits
    for past in (0, 700):
        assert model.step(x, model.cache(1, past, 1), past, workspace=workspace)[0].isnan().all()
    model.check(model.tokens(), model.cache(1, 9, 1), 9, workspace=workspace)


@only_on_gpu
@pytest.mark.parametrize("warm", [True, False])
def test_a_step_can_be_captured(backend, warm):
    model = small(backend)
    x, cache, workspace = model.tokens(), model.cache(1, 700, 1), model.workspace(1)
    if warm:
        model.step(x, cache, 700, workspace=workspace)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed, _ = model.step(x, cache, 700, workspace=workspace)
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(replayed, model.step(x, cache, 700)[0], rtol=2e-4, atol=2e-4)


@only_on_gpu
def test_two_streams_at_once(backend):
    model = Model(backend, storage=torch.bfloat16, persistent=True, **(MODELS["llama_1b"] | {"layers": 8}))
    runs = [(model.tokens(), model.cache(1, past, 1), past, None, model.workspace(1)) for past in (30, 700)]
    expected = [model.step(*run)[0] for run in runs]
    streams, outputs = [torch.cuda.Stream() for _ in runs], []
    torch.cuda.synchronize()
    for _ in range(50):
        for stream, run in zip(streams, runs, strict=True):
            with torch.cuda.stream(stream):
                outputs.append(model.step(*run)[0])
    torch.cuda.synchronize()
    assert all(torch.equal(output, expected[index % 2]) for index, output in enumerate(outputs))
