"""`forward`: tokens to logits, over a ragged batch and a paged cache."""

import itertools
import random

import pytest
import torch
from input_rounding import allowance
from matrices import STORAGES, only_on_gpu, random_matrix, with_rounding
from transformer import AMPLITUDE, CPU_PATH, GENERAL_PATH, LLAMA, PERSISTENT_PATH, Model, handles

pytestmark = pytest.mark.usefixtures("one_thread")

VOCABULARY, POSITIONS, PAGES = 104, 400, 96
GIVEN = -(2**31)


class Served:
    """A language model, its pool of pages, and the sequences that have been fed to it."""

    def __init__(self, model, page_size=16, cache_type=torch.float32, head_norm=False, pages=PAGES, cap=0):
        self.model, self.op, self.device = model, model.backend.op, model.backend.device
        sizes = [VOCABULARY] if model.rotary else [VOCABULARY, POSITIONS]
        self.tables = [
            random_matrix(model.backend, model.storage, size, model.width, centred=model.centred) for size in sizes
        ]
        self.head = random_matrix(model.backend, model.storage, VOCABULARY, model.width, model.dtype)
        self.head_norms = [model.norm(model.width, rms=False)] * head_norm
        self.handle = self.op.language_model(
            model.handle, handles(self.tables), handles(self.head_norms), self.head.handle
        )
        self.cap = cap
        if cap:
            self.handle = self.op.soft_capped(self.handle, cap)
        shape = (pages, model.layers, 2, model.key_heads, page_size, model.head_size)
        self.cache = torch.full(shape, torch.nan, dtype=cache_type, device=self.device).permute(1, 2, 0, 3, 4, 5)
        self.page_size, self.free = page_size, random.Random(0).sample(range(pages), pages)
        self.pages, self.tokens = {}, {}
        self.workspace = torch.full((self.op.forward_workspace_size(self.handle, 1024, 1024),), torch.nan).to(
            self.device
        )

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def arguments(self, counts):
        """Gives each sequence so many more tokens. Returns the arguments of `inputs` and `batch`."""
        ids, positions = [], []
        for name, count in counts.items():
            own, pages = self.tokens.setdefault(name, []), self.pages.setdefault(name, [])
            positions += range(len(own), len(own) + count)
            own += torch.randint(VOCABULARY, (count,)).tolist()
            ids += own[-count:]
            while len(pages) * self.page_size < len(own):
                pages.append(self.free.pop())
        lengths = [len(self.tokens[name]) for name in counts]
        width = max(len(self.pages[name]) for name in counts)
        table = [self.pages[name] + [0] * (width - len(self.pages[name])) for name in counts]
        decodes = len(list(itertools.takewhile(lambda count: count == 1, counts.values())))
        frequencies = self.model.frequencies if self.model.rotary else None
        starts = [0, *itertools.accumulate(counts.values())]
        return (
            [self.ints(ids), None, None, self.ints(positions, torch.int64), frequencies, AMPLITUDE],
            [self.ints(starts), self.ints(lengths), self.ints(table), decodes, max(counts.values()), max(lengths)],
        )

    def run(self, inputs, batch, rows):
        logits = torch.full((len(rows), VOCABULARY), torch.nan, device=self.device)
        parts = self.op.inputs(*inputs), self.op.batch(*batch)
        self.path = self.op.forward(self.handle, *parts, self.cache, self.ints(rows), logits, [], self.workspace)
        return logits

    def expected(self, name):
        """Every position's logits in float64, from the tokens alone."""
        model, ids = self.model, self.ints(self.tokens[name], torch.int64)
        places = torch.arange(len(ids), device=self.device)
        scale = torch.tensor(model.scales.table).to(self.cache.dtype).item() * model.scales.inputs
        x = (scale * self.tables[0].weight[ids] + (0 if model.rotary else self.tables[1].weight[places]))[None]
        model.positions = lambda *_: places[None]
        for block in model.blocks:
            blank = x.new_zeros((2, 1, model.key_heads, len(ids), model.head_size))
            x = model.reference(block, x, model.reference(block, x, blank, 0, None)[1], 0, None)[0]
        x = model.final(x[0])
        logits = model.scales.logits * self.head(self.head_norms[0](x) if self.head_norms else x)
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits

    def rows_to_check(self, counts):
        return torch.randperm(sum(counts.values())).tolist()

    def check(self, counts, change=None, row_count=None):
        inputs, batch = self.arguments(counts)
        if change is not None:
            change(inputs, batch)
        rows = self.rows_to_check(counts)[:row_count]

        def reference():
            return torch.cat([self.expected(name)[-count:] for name, count in counts.items()])[rows]

        expected = reference()
        error = (self.run(inputs, batch, rows) - expected).norm(dim=1) / expected.norm(dim=1)
        rounding = {torch.float32: 3e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}[self.cache.dtype]
        if self.head.group:
            rounding += allowance(0, (with_rounding(reference) - expected).norm(dim=1) / expected.norm(dim=1))
        assert error.max() < rounding, f"{counts}: token {rows[error.argmax()]} is off by {error.max():.1e}"


MIXED_STEPS = [
    {"a": 37, "b": 1, "c": 70},
    {"a": 1, "b": 1, "c": 1},
    {"b": 1, "a": 1, "c": 131, "d": 16, "e": 1, "f": 2},
    {"c": 1},
    {"d": 1, "c": 1, "a": 1},
    {"d": 1, "c": 1, "a": 1},
    {"d": 1, "c": 1, "a": 1},
    {"e": 200},
]


@pytest.mark.parametrize(
    ("options", "page_size", "cache_type"),
    [
        ({"heads": 2, "head_size": 64}, 16, torch.float32),
        ({"heads": 3, "head_size": 10, "column_major": (True,)}, 32, torch.float32),
        (
            {**LLAMA, "heads": 8, "key_heads": 2, "head_size": 64, "width": 64, "storage": torch.bfloat16},
            32,
            torch.bfloat16,
        ),
        (
            {**LLAMA, "heads": 7, "key_heads": 1, "head_size": 128, "width": 96, "storage": torch.float16},
            64,
            torch.float16,
        ),
        (
            {**LLAMA, "heads": 4, "key_heads": 2, "head_size": 32, "head_norms": True, "windows": (0, 21)},
            16,
            torch.float32,
        ),
    ],
)
def test_prompts_and_decodes_in_one_step(backend, options, page_size, cache_type):
    """With sharper scores, rounding the products to float16 as stock code does would alone come to the limit."""
    served = Served(
        Model(backend, inner=96, sharpness=2 if cache_type == torch.float32 else 1, **options), page_size, cache_type
    )
    for counts in MIXED_STEPS:
        served.check(counts)


@pytest.mark.parametrize("storage", STORAGES)
def test_tables_and_head_in_every_storage(backend, storage):
    served = Served(Model(backend, 2, 64, storage, layers=1, inner=128, persistent=True), head_norm=True)
    served.check({"a": 3, "b": 70})
    assert served.path == (CPU_PATH if backend.device == "cpu" else GENERAL_PATH)
    for decodes in ({"a": 1, "b": 1}, {"b": 1}):
        served.check(decodes)
        assert served.path == (CPU_PATH if backend.device == "cpu" else PERSISTENT_PATH)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_few_decodes_of_unequal_lengths(backend, persistent):
    options = {"key_heads": 2, "inner": 96, "windows": (0, 21), "persistent": persistent}
    served = Served(Model(backend, 4, 32, **options, **LLAMA), pages=100)
    served.check(dict(enumerate([1, 15, 16, 600, 33, 2, 130, 31])))
    for count in (8, 5, 3, 4):
        served.check(dict.fromkeys(range(count), 1))
        assert backend.device == "cpu" or (served.path == PERSISTENT_PATH) == persistent


@only_on_gpu
@pytest.mark.parametrize("storage", [torch.bfloat16, "int4/32", "int4_zero_point/64", "int8"], ids=str)
@pytest.mark.parametrize("width", [96, 576, 2240])
def test_an_rms_norm_that_one_gemm_starts_and_the_next_ends(backend, storage, width):
    """The stream's size differs by token, so each needs its own sum of squares."""
    model = Model(backend, 2, 64, storage, inner=1088, width=width, sharpness=0.5, centred=True, **LLAMA)
    served = Served(model, 16, torch.bfloat16)
    sizes = torch.logspace(-2, 2, VOCABULARY, device=backend.device)[:, None]
    served.tables[0].weight = (served.tables[0].weight * sizes * width**0.5).float().double()

    def as_embeddings(inputs, _):
        inputs[2] = served.tables[0].weight[inputs[0].long()].float()
        inputs[0][:] = GIVEN

    for counts in ({"a": 35}, {"b": 130, "c": 3}, {"d": 333, "a": 270}):
        served.check(counts, as_embeddings)


def test_many_decodes_of_unequal_lengths(backend):
    model = Model(backend, 4, 64, torch.float16, layers=1, inner=64, width=64, key_heads=1, **LLAMA)
    served = Served(model, 16, torch.float16, pages=300)
    served.check({name: 1 + name * 7 % 23 for name in range(70)})
    served.check(dict.fromkeys(range(70), 1))


def test_a_shared_prefix(backend):
    served = Served(Model(backend, 2, 16, **LLAMA))
    served.check({"a": 40})
    served.tokens["b"], served.pages["b"] = served.tokens["a"][:32], served.pages["a"][:2]
    served.check({"a": 1, "b": 9})


def test_pages_before_the_window_are_not_read(backend):
    served = Served(Model(backend, 2, 64, windows=(20,), **LLAMA))
    served.check({"a": 100})
    for page in served.pages["a"][:5]:
        served.cache[:, :, page] = torch.nan
    served.check({"a": 5})
    served.check({"a": 1})


def test_tokens_of_the_step_before_and_given_embeddings(backend):
    served = Served(Model(backend, 2, 16))

    def stand_in(inputs, _):
        ids = inputs[0].long()
        inputs[1], inputs[2] = inputs[0].flip(0), served.tables[0].weight[ids].float()
        inputs[0][::3] = GIVEN
        inputs[0][1::3] = (torch.arange(len(ids)) - len(ids))[1::3]

    served.check({"a": 1, "b": 1, "c": 9}, stand_in)


def test_frequencies_for_each_token(backend):
    served = Served(Model(backend, 2, 16, **LLAMA))

    def scaled_against_the_positions(inputs, _):
        factors = 2 ** (torch.arange(len(inputs[3]), device=backend.device) % 3)
        inputs[3], inputs[4] = inputs[3] * factors, inputs[4] / factors[:, None]

    served.check({"a": 5, "b": 7}, scaled_against_the_positions)


def test_a_negative_position_adds_nothing(backend):
    served = Served(Model(backend, 2, 16))

    def add_them_here(inputs, _):
        inputs[2] = (served.tables[0].weight[inputs[0].long()] + served.tables[1].weight[inputs[3]]).float()
        inputs[0][:4], inputs[3][:4] = GIVEN, -3

    served.check({"a": 6}, add_them_here)


@pytest.mark.parametrize("tokens", [20, 90])
def test_a_step_without_logits_fills_the_cache(backend, tokens):
    served = Served(Model(backend, 2, 16))
    served.run(*served.arguments({"a": tokens}), [])
    served.check({"a": 1})


@pytest.mark.parametrize("row_count", [1, 3, 75, 76])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_logits_for_some_tokens_of_a_prompt(backend, dtype, row_count):
    served = Served(Model(backend, 2, 32, dtype, layers=2, inner=96, **LLAMA), cache_type=dtype)
    served.check({"a": 1, "b": 80, "c": 70}, row_count=row_count)
    served.check({"a": 1, "b": 1, "c": 1})


@pytest.mark.parametrize("backend", ["baseline"], indirect=True)
@pytest.mark.parametrize(
    ("part", "index", "value", "message"),
    [
        (0, 0, [1, VOCABULARY, 1], r"tokens\[1\] is 104"),
        (0, 0, [1, 1, -1], r"previous\[0\]"),
        (0, 0, [GIVEN, 1, 1], "embeddings, which is None"),
        (0, 3, [0, 0, POSITIONS], r"positions\[2\] is 400"),
        (1, 0, [0, 1, 4], "query_starts must run from 0 to 3"),
        (1, 0, [0, 2, 3], "sequence 0 must have 1 to 1 queries"),
        (1, 1, [1, 3], r"lengths\[1\] must be from 2 to 2"),
        (1, 2, [[0], [PAGES]], r"page_table\[1, 0\] is 96"),
        (1, 3, 2, "cannot hold 3 tokens"),
        (1, 5, 17, "page_table covers 16 positions"),
        (2, 0, 3, r"rows\[0\] is 3"),
    ],
)
def test_bad_indices_are_refused_before_anything_is_written(backend, part, index, value, message):
    served = Served(Model(backend, 2, 16))
    parts = [*served.arguments({"a": 1, "b": 2}), [0]]
    parts[part][index] = served.ints(value, parts[part][index].dtype) if isinstance(value, list) else value
    with pytest.raises(ValueError, match=message):
        served.run(*parts)
    assert served.cache.isnan().all()


def test_full_and_sliding_layers_with_a_cache_each(backend):
    model = Model(
        backend, 4, 64, torch.float16, layers=3, inner=64, key_heads=2, windows=(6, 0), persistent=True, **LLAMA
    )
    dropped = 20
    for sequences, queries in [(1, 1), (2, 1), (2, 70)]:
        x, whole = model.tokens(sequences, queries), model.cache(sequences, 30, queries)
        mask = torch.rand(sequences, 30 + queries, device=backend.device) < 0.8
        caches = [whole[1:2].clone(), whole[::2, ..., dropped:, :].clone()]
        model.check(x, whole.clone(), 30, mask)
        expected, _ = model.step(x, whole, 30, mask)
        out = torch.full_like(x, torch.nan)
        rope = (model.positions(x, 30), model.frequencies, AMPLITUDE)
        rest = ([30, 30 - dropped], [mask, mask[:, dropped:]], model.workspace(sequences * queries), out, None)
        backend.op.hybrid_step(model.handle, x, *rope, caches, *rest)
        torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(caches, [whole[1:2], whole[::2, ..., dropped:, :]], rtol=1e-4, atol=1e-4)


def test_more_tokens_than_one_projection_takes(backend):
    Model(backend, 1, 8, layers=2, inner=8).check_random(22000, 3, 1)
