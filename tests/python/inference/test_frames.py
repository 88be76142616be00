"""The op's `frame`, on two small transformers models, beside a loop that calls the stock ones."""

import copy

import pytest
import torch
import transformers
from torch import nn

import opsmith
from opsmith.inference.caches.kv_cache import KvCache
from opsmith.inference.description import UnsupportedError
from opsmith.inference.families import parts
from opsmith.inference.patching.override import override_of
from opsmith.inference.speech.frames import Choice, Frame, Frames

from .families import tiny_config
from .helpers import as_reference, assert_close, needs_transformers, randomize

pytestmark = needs_transformers("4.46", "the families with RoPE")
WIDTH, CODEBOOKS, CODES, FRAMES = 64, 3, 29, 4


class Nested(nn.Module):
    def __init__(self, narrow):
        super().__init__()
        self.talker, self.predictor = (
            transformers.LlamaModel(tiny_config("Llama", hidden_size=x)) for x in (WIDTH, narrow)
        )
        self.projection = nn.ModuleList([nn.Linear(WIDTH, narrow)] if narrow != WIDTH else [])
        self.tables = nn.ModuleList(nn.Embedding(CODES, WIDTH) for _ in range(CODEBOOKS))
        self.heads = nn.ModuleList(nn.Linear(narrow if index else WIDTH, CODES) for index in range(CODEBOOKS))

    def pick(self, index, hidden):
        return torch.multinomial(self.heads[index](hidden[:, -1]).softmax(-1), 1)

    def reference(self, hidden, added):
        """With no cache, so each step runs all that came before."""
        inputs, code = [], self.pick(0, hidden)
        for each in added:
            codes, embedded = [code], [self.tables[0](code)]
            for index in range(1, CODEBOOKS):
                x = nn.Sequential(*self.projection)(torch.cat([hidden, *embedded], 1))
                codes.append(self.pick(index, self.predictor(inputs_embeds=x)[0]))
                embedded.append(self.tables[index](codes[-1]))
            inputs.append(sum(embedded) + each)
            hidden = self.talker(inputs_embeds=torch.cat(inputs, 1))[0][:, -1:]
            code = self.pick(0, hidden)
            yield torch.cat([*codes[1:], code], 1).t(), hidden

    def frames(self, sequences):
        stacks = tuple(override_of(stack).bind()[1] for stack in (self.talker, self.predictor))
        projection, heads = (list(map(parts.projection, group)) for group in (self.projection, self.heads))
        tables = list(map(parts.table, self.tables))
        empty = KvCache.allocate(stacks[0].cache_shape(sequences, (None,) * 3), 0)
        return Frames(stacks, projection, tables, heads, (Choice(do_sample=True),) * 2, sequences), empty


@pytest.mark.parametrize(("narrow", "sequences"), [(WIDTH, 1), (32, 1), (WIDTH, 3), (32, 20)])
def test_frames_equal_the_nested_loop(device, narrow, sequences):
    model = randomize(Nested(narrow)).to(device)
    stock = as_reference(copy.deepcopy(model))
    opsmith.init_inference(model)
    hidden, *added = torch.randn(1 + FRAMES, sequences, 1, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
    torch.manual_seed(1)
    expected = list(stock.reference(hidden, added))

    frames, kv_cache = model.frames(sequences)
    steps = ((each, torch.full((sequences, 1), index, device=device), None, False) for index, each in enumerate(added))
    torch.manual_seed(1)
    start = Frame(frames.first_codes(hidden, forbid_stop=False)[None], hidden, None, kv_cache, "")
    assert_close([(each.codes, each.hidden) for each in frames.after(start, steps)], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.projection.pop(0), "projection must lead from the talker's width, 64, to"),
        (lambda model: model.tables.pop(1), "tables and as many heads"),
        (lambda model: model.heads.__setitem__(0, nn.Linear(WIDTH, CODES + 1)), "no more rows than its table"),
        (lambda model: model.heads.__setitem__(2, nn.Linear(WIDTH, CODES)), "its stack's width"),
        (lambda model: model.tables.__setitem__(1, nn.Embedding(CODES, 32)), "the talker's width"),
    ],
)
def test_parts_that_do_not_fit_are_refused(change, message):
    model = opsmith.init_inference(Nested(32)).module
    change(model)
    with pytest.raises(UnsupportedError, match=message):
        model.frames(1)
