"""A stack of blocks written without transformers' layers. It computes what a Qwen3 does, under other names."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

WIDTH, HEADS, HEAD_SIZE = 32, 2, 16
NAMES = {
    "token_table": "table",
    "blocks": "trunk",
    "final_norm": "last_norm",
    "attention_norm": "first_norm",
    "attention": "mixer",
    "mlp_norm": "second_norm",
    "qkv": ["queries", "keys", "values"],
    "output": "out",
    "head_norms": ["query_norm", "key_norm"],
    "up": ["gate", "up"],
    "down": "down",
    "windows": "none",
}


def rotate(x, angles):
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-5

    def forward(self, x):
        return self.weight * x * (x.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()


class Mixer(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx, self.head_dim = layer_idx, HEAD_SIZE
        self.queries, self.keys, self.values, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.query_norm, self.key_norm = Norm(HEAD_SIZE), Norm(HEAD_SIZE)

    def forward(self, x, angles, visible, cache):
        q, k, v = (f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.queries, self.keys, self.values))
        q, k = rotate(self.query_norm(q), angles), rotate(self.key_norm(k), angles)
        k, v = cache.update(k, v, self.layer_idx)
        return self.out(functional.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down, self.act = (
            nn.Linear(WIDTH, 48),
            nn.Linear(WIDTH, 48),
            nn.Linear(48, WIDTH),
            nn.SiLU(),
        )

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.first_norm, self.mixer, self.second_norm, self.mlp = Norm(WIDTH), Mixer(index), Norm(WIDTH), Mlp()
        self.gain = 1.0

    def forward(self, x, *context):
        x = x + self.mixer(self.first_norm(x), *context)
        return x + self.gain * self.mlp(self.second_norm(x))


class Rope(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 100 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE), persistent=False)


class OwnModel(nn.Module):
    """It has no hidden states to give, and ignores the arguments that it does not name."""

    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(num_hidden_layers=2, max_position_embeddings=512, use_cache=True)
        self.table, self.trunk = nn.Embedding(211, WIDTH), nn.ModuleList(map(Block, range(2)))
        self.last_norm, self.rotary_emb = Norm(WIDTH), Rope()
        self.input_scale = 1.0

    def forward(self, input_ids=None, inputs_embeds=None, past_key_values=None, position_ids=None, use_cache=True, **_):
        x = self.input_scale * (inputs_embeds if input_ids is None else self.table(input_ids))
        cache = DynamicCache() if past_key_values is None else past_key_values
        past = cache.get_seq_length()
        places = torch.arange(past + x.shape[1], device=x.device)
        positions = places[None, past:] if position_ids is None else position_ids
        angles = positions[:, None, :, None] * self.rotary_emb.inv_freq
        for block in self.trunk:
            x = block(x, angles, places <= places[past:, None], cache)
        return BaseModelOutputWithPast(self.last_norm(x), cache if use_cache else None)
