"""Reads threads' stacks without ever holding a frame.

A frame keeps its variables alive. If we were the last to hold one, their finalizers would run on
our thread. So each stack is read in one C call, in which no other thread can run.
"""

from __future__ import annotations

import sys
import threading
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter
from types import CodeType

from steptop.system import threads

Position = tuple[CodeType, int, int | None]  # the instruction's offset, and its line

_position = attrgetter("f_code", "f_lasti", "f_lineno")


def reading(thread: int) -> threads.Call:
    """A call that gives the thread's positions, innermost first."""
    if not are_readable() and thread != threading.get_ident():
        return threads.call(list)
    innermost = map(dict.get, threads.call(sys._current_frames), [thread])
    frames = accumulate(chain(innermost, repeat("f_back")), getattr)  # type: ignore[arg-type]
    return map(list, map(map, [_position], map(takewhile, [bool], [frames])))


def are_readable() -> bool:
    """Without the GIL, the frames of a thread that runs cannot be read safely."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def read(thread: int) -> list[Position]:
    # Python 3.11 may collect in _current_frames while it holds its list of threads, and deadlock.
    with threads.no_collections():
        positions: list[Position] = next(reading(thread))
    return positions


def with_hooks(positions: list[Position]) -> list[Position]:
    """On a device, backward's hooks run on a thread of autograd's. Its stack continues this one."""
    if not any(code.co_name == "_engine_run_backward" for code, _, _ in positions):
        return positions
    with threads.no_collections():
        running: list[int] = next(map(list, threads.call(sys._current_frames)))
    foreign = (one for one in running if threads.is_foreign(one) and not threads.is_ours(one))
    inner = [stack for stack in map(read, foreign) if stack[-1:] != positions[-1:]]
    return max(inner, key=len, default=[]) + positions


def other_threads(but: int) -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.ident != but]
