"""IndexTTS's way of calling: DeepSpeed's `init_inference`, and beams in a copy of transformers 4.46's loops."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

from opsmith.deepspeed.inference import serve
from opsmith.inference.speech import indextts

from .families import TRANSFORMERS
from .helpers import Pair, falls_back_once, generate, in_our_loop, left_padded, reference_copy
from .speech_model import START_CODE, STOP_CODE, WIDTH, SpeechModel

pytestmark = pytest.mark.skipif(
    TRANSFORMERS.release[:2] != (4, 46), reason="needs transformers 4.46, to copy its loops"
)
DEFAULTS = {"do_sample": True, "num_beams": 3, "top_p": 0.8, "top_k": 30, "temperature": 0.8, "length_penalty": 0.0}
DEFAULTS |= {"repetition_penalty": 10.0, "max_length": 36, "eos_token_id": STOP_CODE, "pad_token_id": STOP_CODE}


@pytest.fixture(scope="module")
def wrapper_class(tmp_path_factory):
    root = tmp_path_factory.mktemp("packages")
    (folder := root / "indextts" / "gpt").mkdir(parents=True)
    loops = Path(transformers.generation.utils.__file__).read_text(encoding="utf-8")
    loops = loops.replace("from ..", "from transformers.").replace("from .", "from transformers.generation.")
    (folder / "transformers_generation_utils.py").write_text(loops, encoding="utf-8")
    shutil.copy(Path(__file__).with_name("index_wrapper.py"), folder / "model_v2.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        yield importlib.import_module("indextts.gpt.model_v2").GPT2InferenceModel
    for name in [name for name in sys.modules if name.partition(".")[0] == "indextts"]:
        del sys.modules[name]


@pytest.fixture
def pair(wrapper_class, device, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", device)
    wrapper = wrapper_class(SpeechModel()).to(device).eval()
    stock = reference_copy(wrapper)
    settings = {"mp_size": 1, "replace_with_kernel_inject": True, "dtype": torch.float32}
    return Pair(stock, wrapper, serve(wrapper, None, settings, pytest.fail))


def speak(wrapper, pads=(3,), **options):
    wrapper.cached_mel_emb = torch.randn(len(pads), 20, WIDTH, generator=torch.Generator().manual_seed(0)).to(
        wrapper.device
    )
    _, mask = left_padded(pads, 21, wrapper.device)
    ids = torch.ones_like(mask).index_fill_(1, mask.new_tensor([20]), START_CODE)
    return generate(wrapper, ids, attention_mask=mask, **DEFAULTS | options)


@pytest.mark.parametrize("options", [{}, {"pads": (0, 5)}, {"do_sample": False}, {"num_beams": 1}], ids=str)
def test_codes_equal_stock(pair, options):
    with in_our_loop(pair.engine):
        pair.assert_agree(lambda wrapper: speak(wrapper, **options))


def test_other_loops_keep_running_on_our_kernels(pair, monkeypatch):
    monkeypatch.setattr(indextts, "_DIGESTS", ())
    with falls_back_once("differs from the one in transformers 4.46"):
        pair.assert_agree(speak)
    assert "stock" not in pair.engine.stats()["blocks"]


def test_without_a_cache_its_codes_have_other_positions(pair):
    cached = speak(pair.stock)
    pair.change_both(lambda wrapper: setattr(wrapper, "kv_cache", False))
    with falls_back_once("keeps no cache"):
        assert not torch.equal(pair.assert_agree(speak), cached)


def test_a_wrapper_that_does_more_keeps_its_loop(pair):
    pair.change_both(lambda wrapper: setattr(wrapper, "gain", -1.0))
    pair.assert_agree(speak)
    assert "does more" in str(pair.engine.stats()["fallbacks"])
