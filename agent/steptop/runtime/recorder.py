"""The buffers that the probes fill, and which thread may fill them.

There is one recorder in a process, because patches outlive a run when other code has captured them.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import wraps
from time import perf_counter_ns
from typing import TYPE_CHECKING, ParamSpec, TypeVar

if TYPE_CHECKING:
    from steptop.runtime.devices import Devices
    from steptop.runtime.sites import Sites
    from steptop.wire.messages import Note

P = ParamSpec("P")
T = TypeVar("T")

MAX_NOTES = 20_000

# How strongly a call suggests that its thread is the training thread.
LOADS, CALLS_MODEL, MAIN_CALLS_MODEL, LEARNS = range(4)


class Recorder:
    sites: Sites
    devices: Devices

    def __init__(self) -> None:
        self.on = False
        self.marks: list[int] = []
        self.notes: deque[Note] = deque(maxlen=MAX_NOTES)
        self.owner = 0  # the training thread
        self.strength = LOADS
        self.busy = False  # in a phase that takes in all calls made within it
        self.timed_mark: Callable[[int], None] | None = None  # a device's clock puts its own here
        self.words: dict[int, int] = {}  # the probes' cache, emptied every few seconds
        self.names: dict[str, int] = {}
        self.is_compiling: Callable[[], bool] = bool
        self.wake: Callable[[], bool] = bool  # called by the first probe; false if it must not
        self.fail: Callable[[Exception], None] = lambda error: None
        self._thread: threading.Thread | None = None

    def reset(self) -> None:
        self.marks.clear()
        self.notes.clear()
        self.words.clear()
        self.names.clear()
        self.switch_off()

    def switch_off(self) -> None:
        self.on, self.owner, self.strength, self.busy = False, 0, LOADS, False
        self.timed_mark = self._thread = None

    def mark(self, word: int) -> None:
        """A boundary on the training thread."""
        if self.timed_mark is None:
            self.marks += perf_counter_ns(), word
        else:
            self.timed_mark(word)

    def stamp(self, word: int) -> None:
        self.marks += perf_counter_ns(), word  # at once, so no other thread comes between

    def is_training_thread(self, strength: int = LOADS) -> bool:
        return threading.get_ident() == self.owner or self.claim(strength)

    def claim(self, strength: int) -> bool:
        """Makes the calling thread the training thread, if it has the better claim."""
        if not self.on or (self._thread is None and not self.wake()):
            return False
        thread = threading.current_thread()
        if thread is threading.main_thread():
            strength = MAIN_CALLS_MODEL if strength == CALLS_MODEL else strength
        elif strength == LOADS:
            return False  # it may only be fetching ahead
        if self._thread and self._thread.is_alive() and strength <= self.strength:
            return False
        self.owner, self.strength, self._thread = threading.get_ident(), strength, thread
        self.words.clear()
        return True


recorder = Recorder()


def guarded(function: Callable[P, T]) -> Callable[P, T | None]:
    """For all of the agent's own work in the job's threads: a fault ends only the watching."""

    @wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            recorder.fail(error)
            return None

    return guard


def raised_by_signal_handler(error: Exception) -> bool:
    """A handler runs in whatever code is current, and its exception is meant for the script."""
    import signal

    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions = (getattr(handler, "func", handler) for handler in handlers)
    codes = {getattr(function, "__code__", None) for function in functions}
    traceback = error.__traceback__
    while traceback:
        if traceback.tb_frame.f_code in codes:
            return True
        traceback = traceback.tb_next
    return False
