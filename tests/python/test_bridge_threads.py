"""The GIL, and whose threads an op runs on."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import exerciser
import pytest
import torch

import opsmith


@pytest.fixture(scope="module")
def op():
    return opsmith.load(exerciser.FOLDER)


@pytest.fixture
def set_num_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def threads_offered_and_used(op, items):
    marks = torch.empty(items, dtype=torch.int64)
    op.sign(marks)
    return op.threads(), len(set(marks.tolist()))


def test_a_call_releases_the_gil():
    assert exerciser.run_script("""
        import threading, numpy
        flags = numpy.zeros(2, "int32")
        caller = threading.Thread(target=op.meet, args=[flags])
        caller.start()
        while caller.is_alive() and not flags[0]:
            pass
        flags[1] = 1
        caller.join()
        print(*flags)
    """) == ["1", "1"]


def test_set_num_threads_holds_for_the_next_call(op, set_num_threads):
    for count in (3, 1, 2, 5):
        set_num_threads(count)
        assert threads_offered_and_used(op, items=count) == (count, count)
        assert threads_offered_and_used(op, items=60) == (count, count)


@pytest.mark.parametrize("count", [1, 3])
def test_set_num_threads_holds_on_a_new_thread(op, set_num_threads, count):
    set_num_threads(count)
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(threads_offered_and_used, op, 60).result() == (count, count)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads through /proc")
def test_torchs_threads_are_borrowed():
    assert exerciser.run_script("""
        import os, torch
        torch.set_num_threads(3)
        op.prepare("cpu")
        torch.ones(1_000_000).exp()
        before, marks = set(os.listdir("/proc/self/task")), torch.zeros(3, dtype=torch.int64)
        op.sign(marks)
        print(len(set(marks.tolist())), len(set(os.listdir("/proc/self/task")) - before))
    """) == ["3", "0"]


def test_threads_may_call_at_once(op):
    together = threading.Barrier(4)

    def scale_often(factor):
        x, out = torch.ones(1000), torch.zeros(1000)
        together.wait()
        for _ in range(50):
            op.scale(x, out, factor)
        return out.sum().item()

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(scale_often, range(4))) == [0, 1000, 2000, 3000]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_our_own_pool_works_without_torch_and_after_a_fork():
    assert exerciser.run_script("""
        import os, sys, numpy

        def uses_every_thread():
            marks = numpy.zeros(op.threads(), "int64")
            op.sign(marks)
            return len(set(marks)) == len(marks)

        print(uses_every_thread(), "torch" in sys.modules, flush=True)
        if os.fork() == 0:
            sys.exit(not uses_every_thread())
        print(os.wait()[1])
    """) == ["True", "False", "0"]


def test_the_program_may_end_while_a_daemon_thread_calls():
    assert exerciser.run_script("""
        import sys, threading, time
        called = threading.Event()

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        sys.modules["slow_exit"] = SlowExit()

        def call_forever():
            while True:
                op.total([1, 2])
                called.set()

        threading.Thread(target=call_forever, daemon=True).start()
        print(called.wait())
    """) == ["True"]
