"""Models of the speech packages with random weights, at the published sizes or small. They download nothing.

Each function imports its own package, since the packages need different versions of transformers.
"""

import string
import tempfile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models

TEXT = "The best thing about a fast computer is that nobody has to wait for it."
SPEAKER = "ryan"
_SMALL_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}


def letter_tokenizer(*special: str) -> Tokenizer:
    """A token for each character, in place of the vocabulary that comes with a checkpoint."""
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(string.printable)}, []))
    tokenizer.add_special_tokens(list(special))
    return tokenizer


def qwen_config(small: bool, talker_width: int | None = None) -> Any:
    """Qwen3-TTS 0.6B's. A talker that is wider than its predictor, as in 1.7B, gets a projection."""
    from qwen_tts.core.models import Qwen3TTSConfig

    codes = 64 if small else 2048
    blocks = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
    blocks |= {"head_dim": 128, "rope_theta": 1e6, "num_code_groups": 16}
    if small:
        blocks |= _SMALL_BLOCKS | {"num_key_value_heads": 2, "head_dim": 32, "num_code_groups": 4}
    roles = ("pad", "bos", "eos_token", "think", "nothink", "think_bos", "think_eos")
    talker = {
        "num_hidden_layers": 28,
        **blocks,
        "hidden_size": talker_width or blocks["hidden_size"],
        "vocab_size": codes + 1024,
        "text_vocab_size": 128,
        "text_hidden_size": 32 if small else 2048,
        "rope_scaling": {
            "rope_type": "default",
            "mrope_section": [6, 5, 5] if small else [24, 20, 20],
            "interleaved": True,
        },
        **{f"codec_{role}_id": codes + 100 + index for index, role in enumerate(roles)},
        "codec_language_id": {"english": codes + 2},
        "spk_id": {SPEAKER: codes + 1000},
        "spk_is_dialect": {SPEAKER: False},
        "code_predictor_config": {"num_hidden_layers": 5, **blocks, "vocab_size": codes},
    }
    text_ids = {f"tts_{role}_token_id": 120 + index for index, role in enumerate(("pad", "bos", "eos"))}
    kind = {"tokenizer_type": "qwen3_tts_tokenizer_12hz", "tts_model_size": "0b6", "tts_model_type": "custom_voice"}
    return Qwen3TTSConfig(talker_config=talker, **kind, **text_ids)


def qwen_codec(small: bool) -> Any:
    """It only decodes here, so its encoder is always small."""
    from qwen_tts.core import Qwen3TTSTokenizerV2Config, Qwen3TTSTokenizerV2Model

    encoder = _SMALL_BLOCKS | {"num_key_value_heads": 4, "num_filters": 2, "upsample_groups": 64, "codebook_size": 8}
    decoder = {"codebook_dim": 512, "hidden_size": 512, "intermediate_size": 1024, "head_dim": 64}
    if small:
        decoder = _SMALL_BLOCKS | {"num_key_value_heads": 4, "codebook_dim": 16, "latent_dim": 32, "decoder_dim": 32}
        decoder |= {"codebook_size": 64, "num_quantizers": 4}
    codec = Qwen3TTSTokenizerV2Model(Qwen3TTSTokenizerV2Config(encoder_config=encoder, decoder_config=decoder))
    with torch.no_grad():
        for name, parameter in codec.decoder.named_parameters():
            # The codebooks start as zeros, and the convolutions so small that the audio would not depend on the codes.
            if name.endswith("embedding_sum"):
                parameter.normal_()
            elif parameter.dim() == 3:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
    return codec.eval()


def qwen_tts(small: bool, dtype: torch.dtype = torch.float32) -> Any:
    """What `Qwen3TTSModel.from_pretrained` returns."""
    from qwen_tts import Qwen3TTSModel, Qwen3TTSTokenizer
    from qwen_tts.core.models import Qwen3TTSForConditionalGeneration
    from transformers import PreTrainedTokenizerFast

    model = Qwen3TTSForConditionalGeneration._from_config(qwen_config(small), dtype=dtype).eval()
    codec = Qwen3TTSTokenizer()
    codec.model = qwen_codec(small).to(dtype)
    codec.config, codec.device = codec.model.config, model.device
    model.load_speech_tokenizer(codec)
    letters = letter_tokenizer("<|im_start|>", "<|im_end|>", "assistant")
    return Qwen3TTSModel(model, PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<|im_end|>"))


def chatterbox_t3(small: bool, turbo: bool) -> Any:
    from chatterbox.models.t3 import T3, llama_configs
    from chatterbox.models.t3.modules.t3_config import T3Config

    settings = T3Config()
    if turbo:
        vars(settings).update(llama_config_name="GPT2_medium", speech_tokens_dict_size=6563, input_pos_emb=None)
        vars(settings).update(speech_cond_prompt_len=375, use_perceiver_resampler=False, emotion_adv=False)
    if small:
        sizes = {"hidden_size": 64, "n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 8}
        sizes = sizes if turbo else _SMALL_BLOCKS | {"num_key_value_heads": 4, "head_dim": 16}
        name = f"small {settings.llama_config_name}"
        llama_configs.LLAMA_CONFIGS[name] = llama_configs.LLAMA_CONFIGS[settings.llama_config_name] | sizes
        vars(settings).update(llama_config_name=name, use_perceiver_resampler=False, speech_cond_prompt_len=5)
    t3 = T3(settings)
    if turbo:
        del t3.tfmr.wte
    return t3.eval()


def chatterbox_voice(t3: Any) -> Any:
    from chatterbox.models.t3.modules.cond_enc import T3Cond

    codes = torch.randint(6561, (1, t3.hp.speech_cond_prompt_len))
    return T3Cond(torch.randn(1, 256), cond_prompt_speech_tokens=codes, emotion_adv=torch.full((1, 1, 1), 0.5))


def chatterbox(small: bool, turbo: bool) -> Any:
    """What `from_pretrained` of `ChatterboxTTS` or `ChatterboxTurboTTS` returns, with a voice."""
    from chatterbox import tts, tts_turbo
    from chatterbox.models.s3gen import S3Gen
    from chatterbox.models.tokenizers import EnTokenizer
    from transformers import PreTrainedTokenizerFast

    t3, s3gen = chatterbox_t3(small, turbo), S3Gen(meanflow=turbo).eval()
    if small:
        del s3gen.flow.decoder.estimator.mid_blocks[1:], s3gen.flow.encoder.encoders[1:]
    # A published voice has ten seconds of codes.
    length = 4 if small else 250
    reference = {
        "prompt_token": torch.randint(6561, (1, length)),
        "prompt_token_len": torch.tensor([length]),
        "prompt_feat": torch.randn(1, 2 * length, 80),
        "prompt_feat_len": None,
        "embedding": torch.randn(1, 192),
    }
    letters, voice = letter_tokenizer("[START]", "[STOP]", "[SPACE]"), tts.Conditionals(chatterbox_voice(t3), reference)
    # The watermarker is made here, and stays on the CPU.
    with tempfile.TemporaryDirectory() as folder, torch.device("cpu"):
        if turbo:
            tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="[STOP]")
            return tts_turbo.ChatterboxTurboTTS(t3, s3gen, None, tokenizer, t3.device, voice)
        letters.save(path := str(Path(folder) / "tokenizer.json"))
        return tts.ChatterboxTTS(t3, s3gen, None, EnTokenizer(path), t3.device, voice)
