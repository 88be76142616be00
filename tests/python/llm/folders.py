"""Tiny models as users have them on disk, and what transformers makes of them."""

import dataclasses
import json
import random
import shutil
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from inference.helpers import tiny_model
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

import opsmith

VOCABULARY = 320
BEGIN, END = 0, 1
SPECIAL = ["<s>", "</s>", "<turn>"]
PROSE = "the smith heats the iron until it glows, and then strikes it on the anvil. Zoë sagt: 日本語 🎉 "
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if loop.first and tools %}{{ tools | tojson }}{% endif %}
<turn>{{ message.role }}: {{ message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<turn>{{ speaker | default('assistant') }}:{% endif %}"""


def byte_level_tokenizer():
    """As GPT-2's, Qwen's and Llama 3's. It has fewer tokens than the model, as Qwen's has."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"special_tokens": SPECIAL, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=VOCABULARY - 8, show_progress=False, **options)
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BEGIN)])
    return tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's and Mistral's: it drops a text's first space, and spells rare characters in bytes."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theirons", "▁t", "▁th", "▁the", "▁i"]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("▁", "i")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def save_tokenizer(folder, backend):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return tokenizer


@dataclasses.dataclass
class Saved:
    folder: Path
    stock: Any
    tokenizer: Any

    def open(self, device="cpu", **options):
        return opsmith.LLM(self.folder, device=device, **options)

    def copy(self, folder, **files):
        """Each keyword names a JSON file, and gives keys to set in it."""
        shutil.copytree(self.folder, folder)
        for name, keys in files.items():
            file = folder / f"{name}.json"
            file.write_text(json.dumps(json.loads(file.read_bytes()) | keys))
        return dataclasses.replace(self, folder=folder)

    def greedy(self, ids, count, **options):
        ids = torch.tensor([ids], device=self.stock.device)
        made = self.stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
        return made[0, ids.shape[1] :].tolist()

    def log_softmax(self, prompt, output):
        """[len(output), vocabulary]: the distribution that each token of `output` was drawn from."""
        logits = self.stock(torch.tensor([prompt + output[:-1]], device=self.stock.device)).logits
        return logits[0, len(prompt) - 1 :].double().log_softmax(-1)


def save(folder, family, **options):
    """It has no end token, so a request runs to its length."""
    model = tiny_model("cpu", family=family, vocab_size=VOCABULARY, **options)
    model.save_pretrained(folder)
    return Saved(folder, model, save_tokenizer(folder, byte_level_tokenizer()))


def token_lists(*lengths, seed=0):
    draw = random.Random(seed)
    return [draw.choices(range(len(SPECIAL), VOCABULARY), k=length) for length in lengths]


def greedy(count, **options):
    return opsmith.SamplingParams(temperature=0, max_tokens=count, **options)


def tokens_of(llm, prompts, params):
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params)
    return [result.outputs[0].token_ids for result in results]


def assert_idle(llm):
    stats = llm.stats()
    assert (stats["pages_in_use"], stats["running"], stats["waiting"]) == (0, 0, 0)
