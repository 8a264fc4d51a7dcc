"""Ends a trial that hangs or fills the memory, and leaves none of its processes behind."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from torch.utils.data import _utils

from steptop.system.cgroup import Cgroup
from steptop.system.memory import machine_memory
from steptop.tuner.processes import kill_all
from steptop.units import duration, size

TICK_S = 0.2
TICK_SIGNAL = signal.SIGVTALRM  # SIGALRM and its one timer are the caller's, or the dataset's
RESERVE_BYTES = 500_000_000
GRACE_S = 0.1  # for each worker that is told to stop


class TrialAborted(BaseException):
    """Ends a trial. Not an Exception, which a dataset that skips bad samples would swallow."""


def free_bytes() -> int:
    room = Cgroup(os.getpid()).memory()
    total, available = machine_memory()
    available = total // 2 if available is None else available
    return min(available, room[1]) if room else available


class Watchdog:
    """A trial's limits. It checks in a signal handler, which can interrupt a dataset's sleep."""

    def __init__(self, patience_s: float, on_tick: Callable[[], None]) -> None:
        self.patience_s = patience_s
        self.has_timer = threading.current_thread() is threading.main_thread()
        self.iterator: Any = None  # whose workers are stopped at the end
        self._on_tick = on_tick
        self._reserve = min(RESERVE_BYTES, free_bytes() // 4)
        self._deadline = float("inf")
        self._awaited = ""
        self._armed = False

    def expect(self, what: str, extra_s: float = 0.0) -> None:
        self._awaited = f"no {what} in {duration(self.patience_s + extra_s)}"
        self._deadline = time.monotonic() + self.patience_s + extra_s

    def relax(self) -> None:
        self._deadline = float("inf")

    @contextmanager
    def watching(self) -> Iterator[None]:
        others = set(multiprocessing.active_children())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\.utils\.data|steptop\.")
            try:
                with self._timer():
                    yield
            finally:
                stop_workers(self.iterator)
                self.iterator = None
                for process in set(multiprocessing.active_children()) - others:
                    if getattr(process, "daemon", False):  # as every loader's workers are
                        process.kill()
                        process.join()

    @contextmanager
    def _timer(self) -> Iterator[None]:
        if not self.has_timer:
            yield
            return
        over = threading.Event()

        def tick(thread: int) -> None:
            while not over.wait(TICK_S):
                signal.pthread_kill(thread, TICK_SIGNAL)

        handler, self._armed = signal.signal(TICK_SIGNAL, self._check), True
        ticker = threading.Thread(target=tick, args=[threading.get_ident()], daemon=True)
        try:
            ticker.start()
            yield
        finally:
            self._armed = False
            over.set()
            if ticker.ident:
                ticker.join()
            signal.signal(TICK_SIGNAL, signal.SIG_IGN)  # discards one that is on its way
            signal.signal(TICK_SIGNAL, handler or signal.SIG_DFL)

    def _check(self, *_: object) -> None:
        if not self._armed:
            return
        with _alarm_postponed():
            self._on_tick()
            free = free_bytes()
        if time.monotonic() > self._deadline:
            raise TrialAborted(f"hung: {self._awaited}")
        if free < self._reserve:
            raise TrialAborted(f"out of memory: stopped with {size(free)} left")


@contextmanager
def _alarm_postponed() -> Iterator[None]:
    """Or what the script's handler raises, such as a TimeoutError, would pass for a failed read."""
    handler, rung = signal.getsignal(signal.SIGALRM), []
    if not callable(handler):
        yield
        return
    signal.signal(signal.SIGALRM, lambda number, _: rung.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, handler)
        if rung:
            signal.raise_signal(signal.SIGALRM)


def worker_pids(iterator: Any) -> list[int]:
    return [process.pid for process in getattr(iterator, "_workers", ())]


def stop_workers(iterator: Any) -> None:
    """As torch would, but without its wait of 5 s for each."""
    if not worker_pids(iterator) or iterator._shutdown:
        return
    helpers = []
    for pid in worker_pids(iterator):
        with suppress(psutil.Error):
            helpers += psutil.Process(pid).children(recursive=True)
    interval, _utils.MP_STATUS_CHECK_INTERVAL = _utils.MP_STATUS_CHECK_INTERVAL, GRACE_S
    try:
        with suppress(Exception):  # torch reports a worker's death from a signal handler
            iterator._shutdown_workers()
    finally:
        _utils.MP_STATUS_CHECK_INTERVAL = interval
    for process in iterator._workers:
        process.kill()
        process.join()
    kill_all(helpers)
