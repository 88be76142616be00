"""`opsmith generate`."""

import subprocess
import sys
import unicodedata

import pytest

import opsmith

from .folders import PROSE, greedy


def generate(*words, typed=""):
    command = [sys.executable, "-m", "opsmith", "generate", *map(str, words)]
    return subprocess.run(command, input=typed, capture_output=True, encoding="utf-8")


def spelled_out(text):
    is_control = {each: unicodedata.category(each) == "Cc" and each not in "\n\t" for each in text}
    return "".join(f"\\x{ord(each):02x}" if is_control[each] else each for each in text)


def test_a_prompt_is_continued_and_cannot_drive_the_terminal(llm, tiny, device):
    text = llm.generate(PROSE, opsmith.SamplingParams(temperature=9, seed=3, max_tokens=200))[0].outputs[0].text
    assert spelled_out(text) != text
    options = ["--device", device, "--temperature=9", "--seed=3", "--max-tokens=200"]
    for done in (generate(tiny.folder, *options, PROSE), generate(tiny.folder, "-", *options, typed="\ufeff" + PROSE)):
        assert (done.returncode, done.stdout) == (0, spelled_out(text) + "\n")


def test_a_chat_remembers(llm, tiny, device):
    messages = [{"role": "system", "content": "Be brief."}]
    for line in ("Zoë here.", "Who?"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": llm.chat(messages, greedy(9))[0].outputs[0].text})
    options = ["--device", device, "--temperature=0", "--max-tokens=9", "--system=Be brief."]
    done = generate(tiny.folder, *options, typed="Zoë here.\r\n\nWho?\n")
    assert (done.returncode, done.stdout) == (
        0,
        "".join(spelled_out(each["content"]) + "\n" for each in messages[2::2]),
    )


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [([], 2, "MODEL"), (["./absent", "a"], 1, "is not a folder"), (["./absent", "--top-p=2"], 1, "top_p must be")],
)
def test_errors_have_no_traceback(words, status, message):
    done = generate(*words)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_nothing_heavy_is_imported(tiny):
    code = "import sys, opsmith; opsmith.LLM(sys.argv[1], device='cpu').generate('a'); print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", code, tiny.folder], text=True).split())
    assert modules & {"tokenizers", "torch", "numpy", "transformers", "jinja2", "huggingface_hub"} == {"tokenizers"}
