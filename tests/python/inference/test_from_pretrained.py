"""Plain checkpoints. tests/python/llm has the quantized ones."""

import pytest
import torch
import transformers

import opsmith

from .families import also_for
from .helpers import as_reference, assert_close, tiny_model, tokens


@also_for("Llama", "Qwen2")
def test_the_model_is_what_transformers_loads(tmp_path, device, family):
    saved = tiny_model("cpu", family=family).bfloat16()
    saved.generation_config.max_new_tokens = 7
    saved.save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, torch_dtype=torch.float32)
    for file in (tmp_path / "config.json", tmp_path / "generation_config.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig")
    stock, model = as_reference(stock.to(device)), opsmith.from_pretrained(tmp_path, "float32", device)
    assert (type(model), model.training, model.name_or_path) == (type(stock), False, str(tmp_path))
    assert model.generation_config.max_new_tokens == 7
    assert model.config.to_dict() == stock.config.to_dict()
    for tensors in ("named_parameters", "named_buffers"):
        found, expected = (dict(getattr(each, tensors)()) for each in (model, stock))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    ids = tokens(2, 9, device)
    assert_close(model(ids).logits, stock(ids).logits)
    assert torch.equal(model.generate(ids), stock.generate(ids))
    with torch.inference_mode(), torch.device("meta"):
        own = opsmith.from_pretrained(tmp_path, device=device)
    assert {(each.dtype, each.is_inference()) for each in own.parameters()} == {(torch.bfloat16, False)}
    assert {each.device for each in (*own.parameters(), *own.buffers())} == {model.device}


def test_refusals(tmp_path):
    saved = tiny_model("cpu")
    saved.transformer.wpe.weight.data[3, 3] = 1e5
    saved.save_pretrained(tmp_path)
    for options, words in [
        ({"dtype": torch.float64}, "dtype must be"),
        ({"device": "meta"}, "device must be"),
        ({"dtype": torch.float16}, 'wpe.weight" holds NaN, infinity or a value that is too large for float16'),
    ]:
        with pytest.raises(ValueError, match=words):
            opsmith.from_pretrained(tmp_path, **options)
