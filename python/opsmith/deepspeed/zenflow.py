"""ZenFlow's functions of `cpu_adam`: a trainer hands Adam steps to a worker process through a shared control block.

The block holds counters and a ring of commands, and no lock. Each field has one writer, and a counter is raised only
once what it announces has been written.
"""

import abc
import ctypes
import functools
import importlib
import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.context import SpawnProcess
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsmith.deepspeed.stepping import Step
from opsmith.optim.native import load_op

MAX_GROUPS = 1024
# The engine is never more than two steps ahead of the worker.
_RING = 8
# How often each side looks whether the other still lives.
_POLL_SECONDS = 0.1
_UTILS = "deepspeed.runtime.zenflow.zenflow_utils"


class _Settings(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_double) for name in ("lr", "beta1", "beta2", "eps", "weight_decay", "corrected"))


class _Command(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int64), ("step", ctypes.c_int64), ("groups", _Settings * MAX_GROUPS))


class _Control(ctypes.Structure):
    _fields_ = (
        # The trainer's.
        *((name, ctypes.c_int64) for name in ("groups", "submitted", "collected", "exit")),
        # The worker's.
        *((name, ctypes.c_int64) for name in ("completed", "failed", "worker_id", "parent_id")),
        ("commands", _Command * _RING),
    )

    def counter(self, name: str) -> Tensor:
        return torch.frombuffer(self, dtype=torch.int64, count=1, offset=getattr(_Control, name).offset)[0]

    def await_worker(self, counter: str, least: int, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        is_reached = functools.partial(load_op().await_counter, self.counter(counter), least)
        while not is_reached(min(_POLL_SECONDS, deadline - time.monotonic())):
            if self._worker_is_dead() and not is_reached(0.0):
                raise RuntimeError(
                    "ZenFlow's optimizer process ended before it finished the step\n"
                    "  fix: see its traceback above; if there is none, it was killed, often for lack of memory"
                )
            if time.monotonic() >= deadline:
                return False
        return True

    def _worker_is_dead(self) -> bool:
        if self.failed:
            return True
        is_our_child = self.parent_id == os.getpid()
        return is_our_child and all(child.pid != self.worker_id for child in multiprocessing.active_children())


class _Group(NamedTuple):
    param: Tensor
    # Of each, the two sets that ZenFlow alternates between.
    grads: tuple[Tensor, Tensor]
    firsts: tuple[Tensor, Tensor]
    seconds: tuple[Tensor, Tensor]
    stale: Tensor


@dataclass
class _Worker:
    rule: str
    threads: int
    groups: list[_Group] = field(default_factory=list)

    def run(self, command: _Command) -> None:
        for group, given in zip(self.groups, command.groups, strict=False):
            numbers = command.step, given.beta1, given.beta2, given.eps, bool(given.corrected)
            step = Step(self.rule, given.lr, given.weight_decay, *numbers)
            state = [group.grads[command.slot]], [group.firsts[command.slot]], [group.seconds[command.slot]]
            if group.param.dtype == torch.float32:
                # The snapshot is written in the same pass.
                step.run([group.stale], *state, masters=[group.param])
            else:
                step.run([group.param], *state)
                group.stale.copy_(group.param)


def _run_worker_process(groups: Any, control: Tensor, ready: Any, *arguments: Any) -> None:
    """Takes the place of DeepSpeed's function. A spawned process starts afresh, and may not have the drop-in on."""
    _announce(_Control.from_address(control.data_ptr()))
    # By name, as the drop-in imports this module.
    importlib.import_module("opsmith.deepspeed").enable()
    importlib.import_module(_UTILS).zenflow_optimizer_process(groups, control, ready, *arguments)


class _WorkerProcess(SpawnProcess):
    def __init__(self, groups: Any, control: Tensor, ready: Any, *arguments: Any) -> None:
        super().__init__(target=_run_worker_process, args=(groups, control, ready, *arguments))
        self._ready = ready

    def start(self) -> None:
        """Returns once the worker is ready. DeepSpeed would take ten minutes to notice that it has died."""
        super().start()
        while not self._ready.wait(_POLL_SECONDS):
            if not self.is_alive():
                raise RuntimeError(
                    f"ZenFlow's optimizer process ended as it started, with status {self.exitcode}\n"
                    '  fix: see its traceback above. It imports your script, which needs `if __name__ == "__main__":`'
                )


def _take_over_next_worker(target: object) -> None:
    """DeepSpeed makes the worker's process itself, right after the control block."""
    context = multiprocessing.get_context("spawn")

    def make_process(*arguments: Any, **options: Any) -> SpawnProcess:
        del vars(context)["Process"]
        is_worker = options.get("target") is target
        return _WorkerProcess(*options["args"]) if is_worker else SpawnProcess(*arguments, **options)

    vars(context)["Process"] = make_process


def _announce(control: _Control) -> None:
    parent = multiprocessing.parent_process()
    control.worker_id = os.getpid()
    control.parent_id = parent.pid if parent else 0


class ZenFlow(abc.ABC):
    """`ctrl` is the address of the control block."""

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}
        self._handles = itertools.count()

    @abc.abstractmethod
    def _rule_of(self, optimizer_id: int) -> str: ...

    def zenflow_adam_ctrl_size(self) -> int:
        return ctypes.sizeof(_Control)

    def zenflow_adam_ctrl_init(self, ctrl: int, groups: int) -> None:
        if not 0 <= groups <= MAX_GROUPS:
            raise ValueError(f"ZenFlow takes up to {MAX_GROUPS} groups, but got {groups}\n  fix: raise sub_group_size")
        ctypes.memset(ctrl, 0, ctypes.sizeof(_Control))
        _Control.from_address(ctrl).groups = groups
        if _UTILS in sys.modules:
            _take_over_next_worker(sys.modules[_UTILS].zenflow_optimizer_process)

    def zenflow_adam_submit(self, ctrl: int, slot: int, step: int, *settings: Sequence[float]) -> None:
        """`settings` are lr, beta1, beta2, eps, weight_decay and bias_correction, each with an item for every group."""
        control = _Control.from_address(ctrl)
        if slot not in (0, 1) or list(map(len, settings)) != [control.groups] * len(_Settings._fields_):
            raise ValueError(f"a ZenFlow step needs a slot of 0 or 1, and six lists of {control.groups} settings")
        if not load_op().await_counter(control.counter("completed"), control.submitted - _RING + 1, 0.0):
            raise RuntimeError(f"ZenFlow's worker is {_RING} steps behind\n  fix: wait for a step before the next")
        command = control.commands[control.submitted % _RING]
        command.slot, command.step = slot, step
        for index, numbers in enumerate(zip(*settings, strict=True)):
            command.groups[index] = _Settings(*map(float, numbers))
        load_op().raise_counter(control.counter("submitted"))

    def zenflow_adam_wait(self, ctrl: int, seconds: float) -> bool:
        """Takes one completed step. False after that many seconds; an error as soon as none can come."""
        control = _Control.from_address(ctrl)
        if done := control.await_worker("completed", control.collected + 1, seconds):
            control.collected += 1
        return done

    def zenflow_adam_ctrl_exit(self, ctrl: int) -> None:
        _Control.from_address(ctrl).exit = 1

    def zenflow_adam_create(self, adam_id: int, cores: Sequence[int]) -> int:
        """DeepSpeed has already confined the process to those cores."""
        handle = next(self._handles)
        self._workers[handle] = _Worker(self._rule_of(adam_id), max(len(cores), 1))
        return handle

    def zenflow_adam_destroy(self, handle: int) -> None:
        self._workers.pop(handle, None)

    def zenflow_adam_register_group(self, handle: int, *tensors: Tensor) -> None:
        param, grad0, grad1, first0, first1, second0, second1, stale = (tensor.detach() for tensor in tensors)
        self._workers[handle].groups.append(_Group(param, (grad0, grad1), (first0, first1), (second0, second1), stale))

    def zenflow_adam_run_worker(self, handle: int, ctrl: int) -> None:
        """Runs each step that is submitted, until it is told to exit or the process that started it has ended."""
        control, parent = _Control.from_address(ctrl), multiprocessing.parent_process()
        _announce(control)
        try:
            worker = self._workers[handle]
            if len(worker.groups) != control.groups:
                raise ValueError(f"the worker has {len(worker.groups)} groups, but the trainer has {control.groups}")
            torch.set_num_threads(worker.threads)
            while True:
                is_last_look = control.exit or (parent is not None and not parent.is_alive())
                if load_op().await_counter(control.counter("submitted"), control.completed + 1, _POLL_SECONDS):
                    worker.run(control.commands[control.completed % _RING])
                    load_op().raise_counter(control.counter("completed"))
                elif is_last_look:
                    return
        except BaseException:
            control.failed = 1
            raise
