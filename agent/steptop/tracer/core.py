"""The buffers that the probes fill, and which thread may fill them.

There is one tracer in a process, because patches outlive a run when other code has captured them.
"""

from __future__ import annotations

import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from time import perf_counter_ns
from types import FrameType
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from steptop.system.threads import is_foreign

if TYPE_CHECKING:
    from steptop.protocol.messages import Note
    from steptop.tracer.devices import Devices
    from steptop.tracer.sites import Sites

P = ParamSpec("P")
T = TypeVar("T")
OnMark = Callable[[int], None]

MAX_NOTES = 20_000
MAX_NOTICES = 100
MAX_ERROR = 300
_HAS_VARARGS = 0x04  # inspect.CO_VARARGS, without importing that
_OUR_PACKAGES = {"steptop", "torch", "numpy", "msgspec", *sys.stdlib_module_names} - {"__main__"}

# How strongly a call suggests that its thread is the training thread.
LOADS, CALLS_MODEL, MAIN_CALLS_MODEL, LEARNS = range(4)


class Tracer:
    """The marks, values and notes that wait to be sent, and the thread that they are about."""

    sites: Sites
    devices: Devices

    def __init__(self) -> None:
        self.on = False
        self.marks: list[int] = []
        self.values: list[int | float] = []  # in threes, as in a ValuesNote
        extend = self.marks.extend
        self.stamp: OnMark = lambda word: extend((perf_counter_ns(), word))  # both at once
        self.mark: OnMark = self.stamp  # a boundary on the training thread; see ``route_marks``
        self.plain_thread = 0  # the training thread, while a probe may stamp without ``mark``
        self.notes: deque[Note] = deque(maxlen=MAX_NOTES)
        self.training_thread = 0  # its id
        self.priority = LOADS
        self.in_phase = False  # in a phase that takes in all calls made within it
        self._routes: dict[str, OnMark | None] = {"first": None, "stamp": None}
        self.words: dict[int, int] = {}  # the probes' cache, emptied every few seconds
        self.module_words: dict[int, list[int | None]] = {}  # by id: not learning, and learning
        self.names: dict[str, int] = {}
        self.is_compiling: Callable[[], bool] = bool
        self.wake: Callable[[], bool] = bool  # called by the first probe; false if it must not
        self.fail: Callable[[Exception], None] = lambda error: None
        self.on_error: Callable[[BaseException], None] = lambda error: None  # passing a probe
        self._thread: threading.Thread | None = None
        self._told: set[str] = set()
        self.own_ns = 0  # the agent's timed work in the job's threads

    def reset(self) -> None:
        self.marks.clear()
        self.values.clear()
        self.notes.clear()
        self.forget_words()
        self.names.clear()
        self._told.clear()
        self.own_ns = 0
        self.switch_off()

    def forget_words(self) -> None:
        self.words.clear()
        self.module_words.clear()

    def switch_off(self) -> None:
        self.on, self.training_thread, self.priority, self.in_phase = False, 0, LOADS, False
        self._thread = None
        self.route_marks(first=None, stamp=None)

    def route_marks(self, **routes: OnMark | None) -> None:
        """``first`` sees each mark before it is stamped. ``stamp`` stamps it, for a device."""
        self._routes.update(routes)
        is_routed = any(self._routes.values())
        self.mark = self._by_routes if is_routed else self.stamp
        self.plain_thread = 0 if is_routed else self.training_thread

    def _by_routes(self, word: int) -> None:
        if first := self._routes["first"]:
            first(word)
        (self._routes["stamp"] or self.stamp)(word)

    @property
    def native_id(self) -> int:
        """The training thread's, as the system knows it."""
        return (self._thread and self._thread.native_id) or 0

    def tell(self, text: str) -> None:
        """A notice to the user, once."""
        from steptop.protocol.entries import Notice

        if text not in self._told and len(self._told) < MAX_NOTICES:
            self._told.add(text)
            self.notes.append(Notice(text))

    def is_training_thread(self, priority: int = LOADS) -> bool:
        return threading.get_ident() == self.training_thread or self.claim(priority)

    def claim(self, priority: int) -> bool:
        """Makes the calling thread the training thread, if it has the better claim."""
        if not self.on or (self._thread is None and not self.wake()):
            return False
        if (
            self.priority > LOADS
            and self._thread
            and self._thread.is_alive()
            and is_foreign(threading.get_ident())
        ):
            return False  # autograd's thread for a device, in a backward pass within another
        thread = threading.current_thread()
        if thread is threading.main_thread():
            priority = MAIN_CALLS_MODEL if priority == CALLS_MODEL else priority
        elif priority == LOADS:
            return False  # it may only be fetching ahead
        if self._thread and self._thread.is_alive() and priority <= self.priority:
            return False
        self.training_thread, self.priority, self._thread = threading.get_ident(), priority, thread
        self.forget_words()
        self.route_marks()
        return True


tracer = Tracer()


def guarded(function: Callable[P, T]) -> Callable[P, T | None]:
    """For all of the agent's own work in the job's threads: a fault ends only the watching."""

    @wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if is_the_jobs(error):
                raise
            tracer.fail(error)
            return None

    return guard


@contextmanager
def tolerating(*kinds: type[Exception]) -> Iterator[None]:
    """``contextlib.suppress`` for the job's threads, where any line may raise the job's error."""
    try:
        yield
    except kinds as error:
        if is_the_jobs(error):
            raise
        from steptop.debug_log import log

        log.debug("going on without this", exc_info=True)


def error_line(error: BaseException) -> str:
    from steptop.protocol.masking import mask

    lines = f"{type(error).__name__}: {error}".strip().removesuffix(":").splitlines()
    return mask(lines[0])[:MAX_ERROR]  # a secret that is cut short is not known for one


def for_the_job(wait: Callable[[], T]) -> T:
    """Waits for a device. It reports an error of queued work only once, so that is the job's."""
    return wait()


def is_the_jobs(error: Exception) -> bool:
    """Whether an exception in our code is meant for the script.

    That is a device's, a signal handler's, or one that another thread has set, as a timeout does.
    The last is known by a class that none of the code on its way could have raised.
    """
    traceback, is_set = error.__traceback__, not _is_known(type(error).__module__)
    while traceback:
        frame = traceback.tb_frame
        if frame.f_code is for_the_job.__code__ or _is_signal_handler(frame):
            return True
        is_set = is_set and _is_known(frame.f_globals.get("__name__"))
        traceback = traceback.tb_next
    return is_set


def _is_known(module: object) -> bool:
    return str(module).partition(".")[0] in _OUR_PACKAGES


def _is_signal_handler(frame: FrameType) -> bool:
    """It is installed, or was given the frame that it interrupted: it may have removed itself."""
    code, variables = frame.f_code, frame.f_locals
    names = code.co_varnames[: code.co_argcount + bool(code.co_flags & _HAS_VARARGS)]
    may_hold_frame = names and ("frame" in names[-1] or code.co_flags & _HAS_VARARGS)
    if may_hold_frame and names[-1] not in variables:  # `del signum, frame`
        return True
    given = [variables.get(name) for name in names]
    given += [item for value in given if type(value) is tuple for item in value]
    if any(value is frame.f_back for value in given if value is not None):
        return not frame.f_globals.get("__name__", "").startswith("steptop.")
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions = (getattr(handler, "func", handler) for handler in handlers)
    return any(getattr(function, "__code__", None) is code for function in functions)
