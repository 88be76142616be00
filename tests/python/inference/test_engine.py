"""The engine stands in for the model, says what ran, and can be undone."""

import copy
import pickle
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from torch import nn

import opsmith
from opsmith.inference import versions

from .families import VOCABULARY, also_for, part_of
from .helpers import accelerate, as_reference, assert_close, decode, falls_back_once, gpu_code, step, tiny_model, tokens
from .quantized import small_model


@pytest.fixture
def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=["input_ids", "attention_mask"]
    )


def test_the_models_attributes_are_the_engines(pair):
    engine, model = pair.engine, pair.fast
    assert (engine.config, engine.device, engine.dtype) == (model.config, model.device, model.dtype)
    engine.generation_config = transformers.GenerationConfig(max_new_tokens=2)
    assert model.generate(tokens(1, 3, model.device)).shape == (1, 5)
    assert opsmith.init_inference(engine).module is model
    with pytest.raises(AttributeError, match="no_such_name"):
        _ = engine.no_such_name


@pytest.mark.parametrize("wrap", [lambda each: each, nn.Sequential], ids=["alone", "nested"])
def test_the_models_keys_are_the_engines(pair, device, wrap):
    engine, stock = wrap(pair.engine), wrap(pair.stock)
    assert list(engine.state_dict()) == list(stock.state_dict())
    assert list(dict(engine.named_parameters())) == list(dict(stock.named_parameters()))
    pair.stock.load_state_dict(tiny_model(device, seed=1).state_dict())
    engine.load_state_dict(stock.state_dict())
    pair.assert_decodes_like_stock()


def test_a_checkpoint_of_deepspeeds_engine_loads(pair, device):
    pair.stock.load_state_dict(tiny_model(device, seed=1).state_dict())
    pair.engine.load_state_dict(pair.stock.state_dict(prefix="module."))
    pair.assert_decodes_like_stock()


@pytest.mark.parametrize(
    ("task", "architecture", "options"),
    [
        ("text-generation", None, {"max_new_tokens": 5, "do_sample": False}),
        ("text-classification", transformers.GPT2ForSequenceClassification, {}),
    ],
    ids=["generation", "classification"],
)
def test_as_a_pipelines_model(device, tokenizer, task, architecture, options):
    pipe = transformers.pipeline(
        task, as_reference(tiny_model(device, architecture)), tokenizer=tokenizer, device=device
    )
    [expected] = pipe("w5 w17 w3", **options)
    pipe.model = engine = opsmith.init_inference(pipe.model)
    for each in (pipe, transformers.pipeline(task, engine, tokenizer=tokenizer, device=device)):
        before = sum(engine.stats()["blocks"].values())
        [found] = each("w5 w17 w3", **options)
        assert found == expected | ({"score": pytest.approx(expected["score"], rel=1e-4)} if "score" in found else {})
        assert sum(engine.stats()["blocks"].values()) > before


def test_as_an_assistant_model(pair, device):
    ids, options = tokens(1, 4, device), {"max_new_tokens": 8, "eos_token_id": 0, "pad_token_id": 0}
    expected = pair.stock.generate(ids, **options)
    assert_close(pair.stock.generate(ids, assistant_model=pair.engine, **options), expected)
    assert pair.engine.stats()["blocks"]


def test_stats_count_each_path_and_reason(pair, device):
    code = {} if device == "cpu" else {"gpu_code": gpu_code()}
    assert pair.engine.stats() == code | {"blocks": {}, "head": {}, "generate": {}, "fallbacks": {}}
    step(pair.fast, tokens(2, 70, device))
    pair.engine.generate(tokens(2, 3, device), max_new_tokens=3)
    pair.engine.generate(tokens(2, 3, device), max_new_tokens=2, token_type_ids=tokens(2, 3, device))
    with falls_back_once("training"):
        for _ in range(2):
            pair.fast.train()(tokens(1, 2, device))
    assert pair.engine.stats() == code | {
        "blocks": ({"cpu": 6} if device == "cpu" else {"cuda": 3, "cuda_persistent": 3}) | {"stock": 2},
        "head": {"stock": 3, device: 2},
        "generate": {"opsmith": 1, "stock": 1},
        "fallbacks": {
            "blocks": {"it is in training mode": 2},
            "generate": {"it was given token_type_ids": 1},
        },
    }


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "weights"), [("GPT2", "bfloat16"), ("Llama", None)])
def test_decoding_takes_the_resident_kernel(family, weights):
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 2048, "num_key_value_heads": 4}
    model = tiny_model("cuda", family=family, **({"n_embd": 1024, "n_head": 16} if family == "GPT2" else sizes))
    engine = opsmith.init_inference(model, torch.bfloat16, weights)
    engine.generate(tokens(1, 4, "cuda"), max_new_tokens=4)
    assert engine.stats()["blocks"] == {"cuda": 1, "cuda_persistent": 3}


@pytest.mark.usefixtures("float_products")
@pytest.mark.parametrize("weights", [None, "bfloat16", "int4"])
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_restore_leaves_a_stock_model(device, family, weights):
    model, ids = small_model(device, family), tokens(2, 7, device)
    part_of(model, "h.1.mlp.c_fc").weight.requires_grad_(False)

    def description():
        hooks = [len(each._state_dict_hooks) for each in model.modules()]
        parameters = [(name, type(each), each.stride(), each.requires_grad) for name, each in model.named_parameters()]
        return [set(vars(each)) for each in model.modules()], hooks, parameters

    before = description()
    engine = opsmith.init_inference(model, weights=weights)
    accelerated = decode(model, ids)
    assert opsmith.restore(engine) is model
    assert description() == before
    assert b"opsmith" not in pickle.dumps(model)
    assert_close(decode(as_reference(model), ids), accelerated)
    assert_close(engine.generate(ids, max_new_tokens=3), model.generate(ids, max_new_tokens=3))
    assert engine.stats()["blocks"] == {}
    assert_close(decode(opsmith.init_inference(copy.deepcopy(model)).module, ids), accelerated)


def test_restore_under_a_wrapper_of_our_forward(pair, device):
    stack = pair.fast.base_model
    ours = stack.forward
    stack.forward = lambda *args, **kwargs: ours(*args, **kwargs)
    pair.assert_decodes_like_stock()
    opsmith.restore(pair.fast)
    with pytest.raises(pytest.fail.Exception, match="stock GPT2Block"):
        pair.fast(tokens(1, 2, device))


def test_restore_refuses_what_is_no_module_and_leaves_a_stock_one():
    model = nn.Linear(2, 2)
    assert opsmith.restore(model) is model
    with pytest.raises(TypeError, match="restore needs"):
        opsmith.restore("gpt2")


@also_for("Llama")
def test_an_older_transformers_gets_the_stock_code(device, family, monkeypatch):
    monkeypatch.setattr(versions, "TRANSFORMERS", (4, 38) if family == "GPT2" else (4, 45))
    pair, ids = accelerate(tiny_model(device, family=family)), tokens(1, 4, device)
    with falls_back_once("need transformers " + ("4.39" if family == "GPT2" else "4.46")):
        assert_close(pair.engine.generate(ids, max_new_tokens=3), pair.stock.generate(ids, max_new_tokens=3))
    assert (pair.engine.stats()["blocks"], pair.engine.stats()["head"]) == ({"stock": 3}, {})


FORKING = """
import os, signal, threading, torch, transformers, opsmith
torch.set_num_threads(1)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=500, n_embd=256, n_layer=1, n_head=4))
torch.set_num_threads(2)
opsmith.restore(opsmith.init_inference(model, torch.bfloat16, "bfloat16"))
engine = opsmith.init_inference(model, torch.float32, "int8")
if not os.fork():
    signal.alarm(60)
    print(engine.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2, pad_token_id=0).shape[1], flush=True)
    os._exit(0)
os.wait()

def once_the_main_thread_has_returned():
    threading.main_thread().join()
    print(opsmith.init_inference(model).module is model)

threading.Thread(target=once_the_main_thread_has_returned).start()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_worker_and_a_late_thread_get_their_engines():
    assert (
        subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, check=True).stdout
        == "5\nTrue\n"
    )
