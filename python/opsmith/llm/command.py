"""`opsmith generate`."""

import argparse
import contextlib
import dataclasses
import io
import signal
import sys
import warnings
from collections.abc import Callable, Generator
from typing import Any, TextIO

from opsmith.llm.llm import LLM
from opsmith.llm.sampling_params import SamplingParams

_INTERRUPTED = 128 + signal.SIGINT
_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(0x20), *range(0x7F, 0xA0)] if chr(code) not in "\n\t"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opsmith generate",
        usage="%(prog)s MODEL [PROMPT] [OPTION ...]",
        description="Continues PROMPT with a language model. Without one it chats: each line that you type is a "
        "message, Ctrl-C cuts an answer short, and Ctrl-D (Ctrl-Z and Enter on Windows) ends the chat.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="a text, or - for all of standard input")
    parser.add_argument("--chat", action="store_true", help="answer PROMPT as a message, instead of continuing it")
    parser.add_argument("--system", metavar="TEXT", help="the system message; implies --chat")
    model = parser.add_argument_group("the model")
    model.add_argument("--device", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    model.add_argument("--dtype", help="float32, float16 or bfloat16; by default the checkpoint's")
    model.add_argument("--weights", metavar="FORMAT", help="store the matrices as, say, int8 or int4")
    sampling = parser.add_argument_group("sampling", "The defaults are those in the model's generation_config.json.")
    sampling.add_argument("--max-tokens", metavar="N", type=int, help="by default, until the model ends its text")
    sampling.add_argument("--temperature", metavar="T", type=float, help="0 takes the likeliest token")
    sampling.add_argument("--top-k", metavar="K", type=int)
    sampling.add_argument("--top-p", metavar="P", type=float)
    sampling.add_argument("--min-p", metavar="P", type=float)
    sampling.add_argument("--repetition-penalty", metavar="R", type=float)
    sampling.add_argument("--seed", metavar="N", type=int)
    sampling.add_argument("--stop", metavar="TEXT", action="append", help="end before this text; may be repeated")
    return parser


def _write(stream: TextIO, text: str) -> None:
    """Control characters are spelled out, so that neither a model nor its files can drive the terminal."""
    stream.write(text.translate(_CONTROLS))
    stream.flush()


def _write_answer(pieces: Generator[str, None, None], written: list[str]) -> None:
    try:
        with contextlib.closing(pieces):
            for piece in pieces:
                written.append(piece)
                _write(sys.stdout, piece)
    finally:
        _write(sys.stdout, "\n")


def _chat(llm: LLM, params: SamplingParams, messages: list[dict[str, str]]) -> None:
    if not llm.get_tokenizer().chat_template:
        raise ValueError("this model has no chat template\n  fix: give it a PROMPT to continue")
    is_typed = sys.stdin.isatty()
    if is_typed and sys.platform != "win32":
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() editing and a history
    while True:
        try:
            line = input("> " if is_typed and sys.stdout.isatty() else "")
        except EOFError:
            return _write(sys.stderr, "\n" * is_typed)
        if not line.strip():
            continue
        question, written = {"role": "user", "content": line}, list[str]()
        try:
            _write_answer(llm.stream([*messages, question], params), written)
        except (KeyboardInterrupt, ValueError) as error:
            # A message that is too long, say, must not cost the conversation.
            if not is_typed:
                raise
            if isinstance(error, ValueError):
                _write(sys.stderr, f"error: {error}\n")
                continue
        messages += [question, {"role": "assistant", "content": "".join(written)}]


def _run(arguments: argparse.Namespace) -> None:
    names = {field.name for field in dataclasses.fields(SamplingParams)}
    chosen: dict[str, Any] = {
        name: value for name, value in vars(arguments).items() if name in names and value is not None
    }
    SamplingParams(**chosen)  # refuses a bad value before the model is loaded
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    llm = LLM(arguments.model, arguments.dtype, arguments.weights, arguments.device)
    chosen.setdefault("max_tokens", None)
    params = dataclasses.replace(llm.get_default_sampling_params(), **chosen)
    messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    if prompt is None:
        return _chat(llm, params, messages)
    is_message = arguments.chat or messages
    _write_answer(llm.stream([*messages, {"role": "user", "content": prompt}] if is_message else prompt, params), [])


def main(words: list[str]) -> int:
    arguments = _parser().parse_intermixed_args(words)
    if sys.platform != "win32":
        # So that `| head` ends it in silence.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # UTF-8, as the program's other commands speak; on Windows a pipe would otherwise get the ANSI code page.
    for stream, encoding in ((sys.stdin, "utf-8-sig"), (sys.stdout, "utf-8")):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding=encoding, newline=None)
    return run_reporting(lambda: _run(arguments))


def run_reporting(work: Callable[[], None]) -> int:
    """Writes its warnings and its error, if any, for a person. Returns the exit status."""
    warnings.showwarning = lambda message, *_: _write(sys.stderr, f"warning: {message}\n")
    try:
        work()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        _write(sys.stderr, f"error: {str(error) or 'out of memory'}\n")
        return 1
    return 0
