"""Streams, and calls that are cut short."""

import signal
import threading

import pytest

from .folders import PROSE, assert_idle, greedy


def test_pieces_make_the_text(llm, tiny):
    pieces = list(llm.stream(PROSE, greedy(60)))
    expected = tiny.tokenizer.decode(tiny.greedy(tiny.tokenizer.encode(PROSE), 60), skip_special_tokens=True)
    assert "".join(pieces) == llm.generate(PROSE, greedy(60))[0].outputs[0].text == expected
    assert len(pieces) > 5
    assert all(pieces)


def test_a_conversation_is_answered(llm):
    messages = [{"role": "user", "content": PROSE}]
    assert "".join(llm.stream(messages, greedy(20))) == llm.chat(messages, greedy(20))[0].outputs[0].text


@pytest.mark.parametrize("taken", [0, 2])
@pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
def test_its_end_frees_its_pages(llm, taken, closes):
    pieces = llm.stream(PROSE, greedy(4000))
    for _ in range(taken):
        next(pieces)
    assert llm.stats()["pages_in_use" if taken else "waiting"] > 0
    if closes:
        pieces.close()
    else:
        del pieces
    assert_idle(llm)


def test_it_outlives_its_llm(tiny, device):
    pieces = tiny.open(device).stream({"prompt_token_ids": [7, 8]}, greedy(9, detokenize=False))
    assert list(pieces) == tiny.greedy([7, 8], 9)


@pytest.mark.parametrize("streams", [True, False], ids=["stream", "generate"])
def test_ctrl_c(llm, tiny, streams):
    def interrupt():
        while not llm.stats()["pages_in_use"]:
            pass
        signal.raise_signal(signal.SIGINT)

    watcher = threading.Thread(target=interrupt)
    watcher.start()
    with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps it, with all its frames
        list(llm.stream(PROSE, greedy(4000))) if streams else llm.generate([PROSE] * 300, greedy(4000))
    watcher.join()
    assert kept.traceback
    assert llm.stats()["steps"] < 3000
    assert llm.generate({"prompt_token_ids": [9]}, greedy(5))[0].outputs[0].token_ids == tiny.greedy([9], 5)
    assert_idle(llm)
