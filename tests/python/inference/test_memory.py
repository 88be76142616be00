"""What an accelerated model holds on to."""

import gc
import weakref

import pytest
import torch

import opsmith

from .families import POSITIONS, also_for
from .helpers import as_reference, decode, round_weights, tiny_model, tokens


def bytes_in_use(device):
    gc.collect()
    if device == "cuda":
        # memory_allocated() adds the unused ends of recycled blocks, which depend on the tests that ran before.
        return torch.cuda.memory_stats()["requested_bytes.all.current"]
    # torch keeps no count for the CPU. type() rather than isinstance(), which wakes lazy modules.
    tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def use_every_route(engine, device):
    for length in (4, 40):
        engine.generate(tokens(1, length, device), do_sample=True, max_new_tokens=4)
        decode(engine.module, tokens(1, length + 3, device), prefill=length)


def allocate_torchs_own_workspaces(device):
    """cuBLAS's are made at the first product and kept, and are not the engine's doing."""
    decode(as_reference(tiny_model(device)), tokens(1, 42, device), prefill=40)


@pytest.mark.parametrize(
    ("rounded_to", "dtype"),
    [(torch.float32, torch.float32), (torch.float16, torch.float32), (torch.bfloat16, torch.bfloat16)],
    ids=["fp32", "fp16-rounded", "bf16"],
)
def test_extra_memory_is_at_most_a_tenth_of_the_weights(device, rounded_to, dtype):
    allocate_torchs_own_workspaces(device)
    width, layers = 512, 4
    model = round_weights(tiny_model(device, n_embd=width, n_head=8, n_layer=layers), rounded_to).to(dtype)
    weights = sum(weight.numel() for weight in model.parameters()) * dtype.itemsize
    kv_cache = 2 * layers * POSITIONS * width * dtype.itemsize
    before = bytes_in_use(device)
    engine = opsmith.init_inference(model)
    use_every_route(engine, device)
    assert bytes_in_use(device) - before <= kv_cache + weights / 10


def test_nothing_grows_over_1000_generations(device):
    engine = opsmith.init_inference(tiny_model(device, n_layer=1))
    prompts = [tokens(rows, length, device) for rows, length in [(1, 2), (2, 5), (1, 20), (3, 3), (1, 9)]]

    def run_generations(count):
        for index in range(count // 2):
            ids = prompts[index % len(prompts)]
            engine.generate(ids, do_sample=True, max_new_tokens=2)
            decode(engine.module, ids, prefill=ids.shape[1] - 1)
        return bytes_in_use(device), len(gc.get_objects())

    bytes_before, objects_before = run_generations(40)
    bytes_after, objects_after = run_generations(1000)
    assert bytes_after <= bytes_before
    assert objects_after - objects_before < 250


@also_for("Llama")
def test_dropping_the_model_frees_everything(device, family):
    allocate_torchs_own_workspaces(device)
    use_every_route(opsmith.init_inference(tiny_model(device)), device)
    before = bytes_in_use(device)
    engine = opsmith.init_inference(round_weights(tiny_model(device, family=family), torch.float16))
    use_every_route(engine, device)
    transformer = weakref.ref(engine.module.base_model)
    del engine
    assert bytes_in_use(device) <= before
    assert transformer() is None


@pytest.mark.gpu
@pytest.mark.parametrize("move_through_parent", [False, True])
@also_for("Llama")
def test_moving_to_the_cpu_frees_the_gpu(family, move_through_parent):
    allocate_torchs_own_workspaces("cuda")
    use_every_route(opsmith.init_inference(tiny_model("cuda")), "cuda")
    before = bytes_in_use("cuda")
    engine = opsmith.init_inference(round_weights(tiny_model("cuda", family=family), torch.float16))
    use_every_route(engine, "cuda")
    assert bytes_in_use("cuda") > before
    (torch.nn.Sequential(engine.module) if move_through_parent else engine.module).to("cpu")
    assert bytes_in_use("cuda") <= before
