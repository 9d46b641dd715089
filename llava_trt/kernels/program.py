"""A list of kernels that all threads work through, without going back to Python between them."""

import ctypes
import os
import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

import numpy as np
from llvmlite import ir

from llava_trt.dtypes import Array
from llava_trt.kernels.code import I32, I64, KERNEL, Code, Pointer, Value, Variable
from llava_trt.kernels.targets import Target, compiled
from llava_trt.kernels.weights import aligned_zeros

# A phase is its kernel's address, and then the kernel's arguments.
_WORDS = 24
_SPINS_BEFORE_YIELDING = 2**14
_NATIVE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
if sys.platform == "win32":
    _YIELD = ctypes.windll.kernel32.SwitchToThread
else:
    _YIELD = ctypes.CDLL(None).sched_yield
_YIELD_ADDRESS = ctypes.cast(_YIELD, ctypes.c_void_p).value


def _work(code: Code, _target: Target) -> None:
    """A thread does its own share of each phase, and then what is left of the others'.

    So it reads weights in one long run, and nobody waits for a thread that has not been scheduled.
    """
    table, phases, threads = code.array("table", I64), code.integer("phases"), code.integer("threads")
    counters, pause = code.array("counters", I64), code.integer("yield")  # Taken by thread, finished, and in all.

    def count(counter: Pointer, more: Value) -> Value:
        return code.emit("atomic_rmw", "add", counter.raw, more.raw, "acq_rel")

    def read(counter: Pointer) -> Value:
        return code.emit("load_atomic", counter.raw, "acquire", 8, typ=I64)

    def call(address: Value, kind: Any, *arguments: Any) -> None:
        code.builder.call(code.builder.inttoptr(address.raw, kind.as_pointer()), arguments)

    for index in code.range(phases):
        phase, finished = table + index * _WORDS, counters + threads * phases + index
        tasks, mine = finished[phases], Variable(code.constant(0, I64))
        for other in code.range(threads):
            owner = (code.task + other) % threads
            taken, first = counters + owner * phases + index, (tasks * owner + threads - 1) // threads
            share = (tasks * (owner + 1) + threads - 1) // threads - first
            for _ in code.repeat(lambda: read(taken) < share):  # noqa: B023
                with code.when((task := count(taken, code.constant(1, I64))) < share):
                    call(phase[0], KERNEL, (phase + 1).raw, (first + task).raw, code.scratch.raw)
                    mine.value += 1
        with code.when(mine.value > 0):
            count(finished, mine.value)
        spins = Variable(code.constant(0, I64))
        for _ in code.repeat(lambda: read(finished) < tasks):  # noqa: B023
            spins.value += 1
            with code.when(spins.value > _SPINS_BEFORE_YIELDING):
                call(pause, ir.FunctionType(I32, []))


class _Helpers:
    """Threads that end with this object. In a ThreadPoolExecutor's `submit`, Ctrl-C can leave a lock held for ever."""

    def __init__(self, wanted: int) -> None:
        self.jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.count, self.process = 0, os.getpid()
        weakref.finalize(self, self.jobs.put, None)
        with suppress(RuntimeError):  # No more can be started, and the caller's is enough.
            while self.count < wanted:
                Thread(target=self._help, args=(self.jobs,), name="llava-trt-kernels", daemon=True).start()
                self.count += 1

    @staticmethod
    def _help(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
        while job := jobs.get():
            job()
            del job  # It holds the weights.
        jobs.put(None)


class Program:
    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._threads = target, threads
        self.counts = np.ones(4, np.int64)
        """What may change from run to run. The first stays 1."""
        self._work = _NATIVE(compiled(target, _work).address)
        self._helpers = _Helpers(threads - 1)
        self._table = np.zeros((0, _WORDS), np.int64)
        self._tasks = np.zeros((0, 2), np.int64)
        self._arrays: list[Any] = []  # The table holds only their addresses, so this keeps them alive.
        self._scratch = aligned_zeros((threads, 0))
        self._unfinished: Callable[[], None] | None = None

    def __len__(self) -> int:
        return len(self._table)

    def add(self, kernel: tuple[Hashable, ...], tasks: int, times: int = 0, scratch: int = 0, **arguments: Any) -> None:
        """`kernel` is a writer and its options. `tasks` are multiplied by that count. `scratch` is in floats."""
        native = compiled(self._target, *kernel)
        values = [native.address, *(arguments[name] for name in native.names)]
        self._arrays.append(values)
        self._tasks = np.vstack([self._tasks, [tasks, times]])
        self._table = np.vstack([self._table, np.pad(list(map(_word, values)), (0, _WORDS - len(values)))])
        if scratch > self._scratch.shape[1]:
            self._scratch = aligned_zeros((self._threads, -(-scratch // 16) * 16))

    def run(self, start: int = 0, stop: int | None = None) -> None:
        table = self._table[start:stop]
        # Each run has its own, so that a thread that comes late finds it finished, whatever has begun since.
        counters, (tasks, times) = np.zeros((self._threads + 2, len(table)), np.int64), self._tasks[start:stop].T
        counters[-1] = tasks * self.counts[times]
        words = np.array([_word(table), len(table), self._threads, _word(counters), _YIELD_ADDRESS], np.int64)

        def work(thread: int, _alive: object = counters) -> None:
            self._work(_word(words), thread, _word(self._scratch[thread]))

        if self._helpers.process != os.getpid():  # Threads do not survive a fork.
            self._helpers = _Helpers(self._threads - 1)
        self._unfinished = partial(work, 0)
        for helper in range(self._helpers.count):
            self._helpers.jobs.put(partial(work, helper + 1))
        self.finish()

    def finish(self) -> None:
        """Call this before writing inputs. After Ctrl-C, other threads may still be at the last run."""
        if self._unfinished:
            self._unfinished()
            self._unfinished = None


def _word(value: Array | float | int) -> int:
    if isinstance(value, np.ndarray):
        return int(value.ctypes.data)
    return int(np.float32(value).view(np.int32)) if isinstance(value, float) else int(value)
