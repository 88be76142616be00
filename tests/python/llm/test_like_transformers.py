"""Tokens and probabilities, against transformers' own."""

import copy
import dataclasses

import numpy
import pytest
import torch
import transformers
from inference.families import SHAPED_LIKE_LLAMA

import opsmith

from .folders import greedy, save, token_lists, tokens_of

LIMIT = 16
ORIGINAL = {"original_max_position_embeddings": LIMIT}
SCALINGS = {
    "linear": {},
    "dynamic": {},
    "yarn": ORIGINAL,
    "llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "longrope": {"short_factor": [1 + n / 8 for n in range(8)], "long_factor": [2.0 + n for n in range(8)], **ORIGINAL},
}


@pytest.mark.parametrize("family", ["GPT2", *SHAPED_LIKE_LLAMA])
def test_families(tmp_path, device, family):
    """All but GPT-2 and Llama have sliding windows, far shorter than these sequences."""
    saved = save(tmp_path, family)
    prompts = token_lists(1, 16, 17, 70)
    assert tokens_of(saved.open(device), prompts, greedy(24)) == [saved.greedy(ids, 24) for ids in prompts]


@pytest.mark.parametrize("kind", SCALINGS)
def test_rope_scalings(tmp_path, device, kind):
    """The lengths cross the limit at which some kinds change. Those keep a state in transformers, hence the copies."""
    options = {
        "rope_scaling": {"rope_type": kind, "factor": 3.0, **SCALINGS[kind]},
        "rope_theta": 100.0,
        "max_position_embeddings": LIMIT if kind == "dynamic" else 3 * LIMIT,
    }
    saved = save(tmp_path, "Llama", **options, **(ORIGINAL if kind == "longrope" else {}))
    prompts = token_lists(3, LIMIT - 4, LIMIT + 1, 33)
    expected = [dataclasses.replace(saved, stock=copy.deepcopy(saved.stock)).greedy(ids, 10) for ids in prompts]
    assert tokens_of(saved.open(device, max_num_batched_tokens=16), prompts, greedy(10)) == expected


def test_a_sliding_window_bounds_the_pages(tmp_path, device):
    saved = save(tmp_path, "Mistral", max_position_embeddings=512)
    llm = saved.open(device, enable_prefix_caching=False)
    pieces = llm.stream({"prompt_token_ids": [5]}, greedy(400, detokenize=False))
    assert max(llm.stats()["pages_in_use"] for _ in pieces) in (1, 2, 3)


@pytest.mark.usefixtures("float_products")
@pytest.mark.parametrize("weights", ["float16", "bfloat16", "int8", "int4", "fp8_e4m3", "fp6_e3m2"])
@pytest.mark.parametrize("family", ["GPT2", "Qwen2"])
def test_weights_are_stored_as_by_init_inference(tmp_path, device, family, weights):
    saved = save(tmp_path, family)
    (prompt,) = token_lists(9)
    options = {"weights": weights, "calibration": False}
    (result,) = saved.open(device, **options).generate({"prompt_token_ids": prompt}, greedy(8, logprobs=0))
    output = result.outputs[0]
    ours = torch.tensor([step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)])
    plain = saved.log_softmax(prompt, output.token_ids)[range(8), output.token_ids]
    opsmith.init_inference(saved.stock.to(device), **options)
    stored = saved.log_softmax(prompt, output.token_ids)[range(8), output.token_ids].cpu()
    assert (ours - stored).norm() < 0.1 * (plain - stored).norm()


@pytest.mark.parametrize(("dtype", "name"), [("half", "float16"), (torch.bfloat16, "bfloat16")])
def test_16_bit_types(tiny, device, dtype, name):
    llm = tiny.open(device, dtype=dtype)
    (prompt,) = token_lists(20)
    output = llm.generate({"prompt_token_ids": prompt}, greedy(8, logprobs=0))[0].outputs[0]
    exact = tiny.log_softmax(prompt, output.token_ids)[range(8), output.token_ids].sum().item()
    assert llm.dtype == name
    assert 1e-5 < abs(output.cumulative_logprob - exact) < 8 * 16 * torch.finfo(getattr(torch, name)).eps


def test_logprobs_are_the_models_own(llm, tiny):
    (prompt,) = token_lists(11)
    params = opsmith.SamplingParams(temperature=2, repetition_penalty=1.3, seed=1, max_tokens=12, logprobs=3)
    output = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0]
    expected = tiny.log_softmax(prompt, output.token_ids)
    for token, step, row in zip(output.token_ids, output.logprobs, expected, strict=True):
        assert set(step) == {token, *row.topk(3).indices.tolist()}
        for each, entry in step.items():
            assert entry.logprob == pytest.approx(row[each].item(), abs=1e-3)
            assert entry.rank == (row >= row[each]).sum()
            assert entry.decoded_token == tiny.tokenizer.decode([each])
    assert max(len(step) for step in output.logprobs) == 4
    assert output.cumulative_logprob == pytest.approx(expected[range(12), output.token_ids].sum().item(), abs=1e-2)


def test_repetition_penalty(llm, tiny):
    (prompt,) = token_lists(60)
    expected = tiny.greedy(prompt, 40, repetition_penalty=1.5)
    assert expected != tiny.greedy(prompt, 40)
    assert tokens_of(llm, [prompt], greedy(40, repetition_penalty=1.5)) == [expected]


def test_samples_follow_the_distribution(llm, tiny):
    (prompt,) = token_lists(5)
    params = opsmith.SamplingParams(n=2000, temperature=1.5, top_k=12, top_p=0.8, seed=0, max_tokens=1)
    outputs = llm.generate({"prompt_token_ids": prompt}, params)[0].outputs
    scores = tiny.log_softmax(prompt, [0]) / 1.5
    for warper in (transformers.TopKLogitsWarper(12), transformers.TopPLogitsWarper(0.8)):
        scores = warper(None, scores)
    expected = scores[0].softmax(-1)
    shares = torch.bincount(torch.tensor([each.token_ids[0] for each in outputs]), minlength=len(expected)) / 2000
    assert [each.index for each in outputs] == list(range(2000))
    assert torch.equal(shares > 0, expected > 0)
    assert (shares - expected).abs().max() < 0.04


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows, device: rows.to(device).requires_grad_(),
        lambda rows, _: rows.T.contiguous().T[None],
        lambda rows, _: rows.numpy().astype(numpy.float64),
        lambda rows, _: rows.tolist(),
    ],
    ids=["torch", "strided", "numpy", "lists"],
)
def test_embeddings_stand_for_their_tokens(llm, tiny, device, convert):
    prompts = token_lists(40, 3)
    rows = tiny.stock.get_input_embeddings()(torch.tensor(prompts[0]))
    results = llm.generate([{"prompt_embeds": convert(rows, device)}, {"prompt_token_ids": prompts[1]}], greedy(8))
    assert [result.outputs[0].token_ids for result in results] == [tiny.greedy(ids, 8) for ids in prompts]
    assert results[0].prompt_token_ids is None


@pytest.mark.real_weights
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_write_the_same_text(device, name):
    texts = ["The lighthouse keeper climbed the stairs at dusk, lit the lamp, and", "Compilers are", "日本の首都は"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    stock = transformers.AutoModelForCausalLM.from_pretrained(name).float()
    llm = opsmith.LLM(name, dtype="float32", device=device)
    results = llm.generate(texts, greedy(16))
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": "Say hello."}]
        texts.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        results += llm.chat(messages, greedy(16))
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    made = stock.generate(**inputs, max_new_tokens=16, pad_token_id=tokenizer.pad_token_id)
    expected = tokenizer.batch_decode(made[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    assert [result.prompt for result in results] == texts
    assert [result.outputs[0].text for result in results] == expected
