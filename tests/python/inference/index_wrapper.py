"""A wrapper that calls its GPT-2 as IndexTTS's does. test_indextts.py imports it under that package's name."""

import torch
from indextts.gpt.transformers_generation_utils import GenerationMixin
from transformers import GPT2PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions


class Positions(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.emb = table

    def forward(self, start, count):
        return self.emb.weight[start : start + count]


class GPT2InferenceModel(GenerationMixin, GPT2PreTrainedModel):
    def __init__(self, speech_model):
        super().__init__(speech_model.gpt.config)
        self.transformer, self.embeddings = speech_model.gpt, speech_model.code_embedding
        self.text_pos_embedding = Positions(speech_model.code_positions)
        self.lm_head = torch.nn.Sequential(speech_model.final_norm, speech_model.code_head)
        self.kv_cache, self.model_parallel, self.cached_mel_emb, self.gain = True, False, None, None

    def prepare_inputs_for_generation(self, input_ids, attention_mask, past_key_values=None, **_):
        cache = past_key_values if self.kv_cache else None
        ids = input_ids[:, -1:] if cache else input_ids
        return {"input_ids": ids, "attention_mask": attention_mask, "past_key_values": cache}

    def forward(self, input_ids, attention_mask, past_key_values=None, return_dict=None):
        prefix = self.cached_mel_emb
        if input_ids.shape[1] == 1:
            # Position 1 is skipped.
            x = self.embeddings(input_ids) + self.text_pos_embedding(attention_mask.shape[1] - prefix.shape[1], 1)
        else:
            codes = input_ids[:, prefix.shape[1] :]
            x = self.embeddings(codes) + self.text_pos_embedding(0, codes.shape[1])
            x = torch.cat([prefix.repeat_interleave(len(x) // len(prefix), 0), x], 1)
        output = self.transformer(inputs_embeds=x, attention_mask=attention_mask, past_key_values=past_key_values)
        logits = self.lm_head(output[0])
        return CausalLMOutputWithCrossAttentions(
            None, logits * self.gain if self.gain else logits, output.past_key_values
        )

    @staticmethod
    def _reorder_cache(cache, beams):
        return tuple(tuple(tensor.index_select(0, beams) for tensor in layer) for layer in cache)
