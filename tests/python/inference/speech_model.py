"""A tiny model built the way XTTS, Tortoise and IndexTTS build theirs."""

import functools

import torch
from transformers import GenerationMixin, GPT2Model, GPT2PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions

from .families import POSITIONS, VOCABULARY, tiny_config
from .helpers import CACHE, randomize

WIDTH = 64
START_CODE = VOCABULARY - 2
STOP_CODE = VOCABULARY - 1


def zero_positions(position_ids, width):
    return torch.zeros(*position_ids.shape, width, device=position_ids.device)


class SpeechDecoder(GPT2PreTrainedModel, GenerationMixin):
    """Generates audio codes after a stored prefix of embeddings, for which the token ids are only placeholders."""

    def __init__(self, speech_model):
        super().__init__(speech_model.gpt.config)
        self.transformer = speech_model.gpt
        self.embeddings = speech_model.code_embedding
        self.pos_embedding = speech_model.code_positions
        self.final_norm = speech_model.final_norm
        self.lm_head = torch.nn.Sequential(speech_model.final_norm, speech_model.code_head)

    def store_prefix(self, prefix):
        """Returns the placeholder ids for `prefix` and the start code."""
        self.prefix = prefix
        ids = torch.ones(prefix.shape[0], prefix.shape[1] + 1, dtype=torch.long, device=prefix.device)
        ids[:, -1] = START_CODE
        return ids

    def prepare_inputs_for_generation(self, input_ids, attention_mask=None, **kwargs):
        cache = kwargs.get(CACHE)
        started = input_ids.shape[1] > self.prefix.shape[1] + 1
        return {
            "input_ids": input_ids[:, -1:] if started and cache is not None else input_ids,
            "attention_mask": torch.ones_like(input_ids) if attention_mask is None else attention_mask,
            "use_cache": kwargs.get("use_cache"),
            CACHE: cache,
        }

    def forward(self, input_ids, attention_mask, **kwargs):
        prefix_length = self.prefix.shape[1]
        if input_ids.shape[1] == 1:
            position = attention_mask.shape[1] - prefix_length - 1
            embeds = self.embeddings(input_ids) + self.pos_embedding.weight[position]
        else:
            codes = input_ids[:, prefix_length:]
            prefix = self.prefix.repeat_interleave(codes.shape[0] // self.prefix.shape[0], dim=0)
            embeds = torch.cat([prefix, self.embeddings(codes) + self.pos_embedding.weight[: codes.shape[1]]], dim=1)
        position_ids = (attention_mask.cumsum(-1) - 1).clamp(min=0)[:, -input_ids.shape[1] :]
        output = self.transformer(
            inputs_embeds=embeds, attention_mask=attention_mask, position_ids=position_ids, **kwargs
        )
        return CausalLMOutputWithCrossAttentions(
            logits=self.lm_head(output[0]),
            past_key_values=output.past_key_values,
            hidden_states=output.hidden_states,
            attentions=output.attentions,
            cross_attentions=output.cross_attentions,
        )

    @staticmethod
    def _reorder_cache(cache, beams):
        if isinstance(cache, tuple):
            return tuple(tuple(tensor.index_select(0, beams) for tensor in layer) for layer in cache)
        cache.reorder_cache(beams)
        return cache

    @torch.inference_mode()
    def stream(self, ids, count):
        """Yields each greedy code with the latent that the vocoder takes."""
        cache = None
        for _ in range(count):
            inputs = self.prepare_inputs_for_generation(ids, use_cache=True, **{CACHE: cache})
            output = self(**inputs, output_hidden_states=True, return_dict=True)
            cache = output.past_key_values
            code = output.logits[:, -1].argmax(-1)
            ids = torch.cat([ids, code[:, None]], dim=1)
            yield code, self.final_norm(output.hidden_states[-1][:, -1])


class SpeechModel(torch.nn.Module):
    """Owns the weights. Its GPT-2 has no `wte`, and a `wpe` that is not a module."""

    def __init__(self):
        super().__init__()
        self.gpt = GPT2Model(tiny_config("GPT2", n_embd=WIDTH))
        del self.gpt.wte
        del self.gpt.wpe
        self.gpt.wpe = functools.partial(zero_positions, width=WIDTH)
        self.code_embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.code_positions = torch.nn.Embedding(POSITIONS, WIDTH)
        self.final_norm = torch.nn.LayerNorm(WIDTH)
        self.code_head = torch.nn.Linear(WIDTH, VOCABULARY)
        randomize(self)
        self.build_decoder()

    def build_decoder(self):
        self.decoder = SpeechDecoder(self).eval()

    def latents(self, prefix, codes):
        embeds = self.code_embedding(codes) + self.code_positions.weight[: codes.shape[1]]
        output = self.gpt(inputs_embeds=torch.cat([prefix, embeds], dim=1), return_dict=True)
        return self.final_norm(output.last_hidden_state)
