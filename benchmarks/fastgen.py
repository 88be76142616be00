"""serve.py's requests through the unmodified `mii.pipeline` on the drop-in, beside LLM. The weights are random.

It needs a GPU, DeepSpeed, pyzmq, ujson, and `pip install --no-deps deepspeed-mii`.
"""

import argparse
import os
import socket
import statistics
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
from models import LLAMA_SHAPES, make_llama, save_checkpoint
from serve import WORKLOADS, Lengths, draw_lengths
from timing import once_ms
from transformers import PreTrainedTokenizerFast

import opsmith


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def save_tokenizer(vocabulary: int, folder: str) -> None:
    """MII takes only text, so both get words that are one token each."""
    words = [*map(str, range(vocabulary - 1)), "<end>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[-1]).save_pretrained(folder)


class Contest:
    def __init__(self, shape: str, dtype: torch.dtype, lengths: Lengths, folder: str) -> None:
        opsmith.deepspeed.enable()
        import mii

        self.vocabulary = LLAMA_SHAPES[shape]["vocab_size"]
        save_checkpoint(make_llama(shape, "cuda", dtype), Path(folder))
        save_tokenizer(self.vocabulary, folder)
        self.llm = opsmith.LLM(folder, device="cuda", use_tqdm_on_load=False)
        # MII would take all of the GPU's memory and two fixed ports. A block holds 64 positions or more.
        blocks = sum((prompt + new) // 64 + 1 for prompt, new in lengths)
        self.pipe: Any = mii.pipeline(
            folder,
            inference_engine_config={"state_manager": {"memory_config": {"mode": "allocate", "size": blocks}}},
            torch_dist_port=free_port(),
            zmq_port_number=free_port(),
        )

    def prompts(self, lengths: Lengths) -> list[str]:
        """Each run has its own, so that none finds its pages in the cache."""
        return [" ".join(map(str, torch.randint(self.vocabulary - 1, (length,)).tolist())) for length, _ in lengths]

    def llm_ms(self, lengths: Lengths) -> float:
        prompts, results = self.prompts(lengths), []
        params = [opsmith.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True) for _, new in lengths]
        ms = once_ms(lambda: results.extend(self.llm.generate(prompts, params, use_tqdm=False)))
        assert [(len(each.prompt_token_ids), len(each.outputs[0].token_ids)) for each in results] == lengths
        return ms

    def mii_ms(self, lengths: Lengths) -> float:
        prompts, results = self.prompts(lengths), []
        # A call has one length for all its outputs, so each request gets its own as it is queued.
        self.pipe._put_request = lambda uid, text, options: type(self.pipe)._put_request(
            self.pipe, uid, text, options | {"max_new_tokens": lengths[uid][1]}
        )
        ms = once_ms(lambda: results.extend(self.pipe(prompts, do_sample=False, ignore_eos=True)))
        assert [(each.prompt_length, each.generated_length) for each in results] == lengths
        return ms

    def report(self, lengths: Lengths, repeats: int) -> None:
        # LLM captures a graph for each size of batch. MII only has kernels to load.
        self.llm_ms(lengths)
        self.mii_ms([(prompt, 4) for prompt, _ in lengths[:32]])
        rounds = [(self.mii_ms(lengths), self.llm_ms(lengths)) for _ in range(repeats)]
        times = [statistics.median(each) for each in zip(*rounds, strict=True)]
        print("| Way | ms | Tokens a second | Time over LLM's |\n|---|---|---|---|")
        for way, ms in zip(("mii.pipeline, on opsmith's ops", "LLM"), times, strict=True):
            print(f"| {way} | {ms:.4g} | {1e3 * sum(new for _, new in lengths) / ms:,.0f} | {ms / times[1]:.2f} |")


def main() -> None:
    shape, dtype, count, *ranges = WORKLOADS["cuda"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=LLAMA_SHAPES, default=shape)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default=dtype)
    parser.add_argument("--requests", type=int, default=count)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    lengths = draw_lengths(arguments.requests, *ranges)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.no_grad():
        contest = Contest(arguments.shape, getattr(torch, arguments.dtype), lengths, folder)
        print(f"{torch.cuda.get_device_name()}, {arguments.shape}, {arguments.dtype}, {len(lengths)} requests\n")
        contest.report(lengths, arguments.repeats)
        contest.pipe.destroy()


if __name__ == "__main__":
    main()
