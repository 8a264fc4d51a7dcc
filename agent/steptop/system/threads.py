"""Threads that the script cannot notice: ``threading`` does not list them, and they never collect.

A garbage collection runs finalizers on whichever thread set it off, and a database connection or a
Tk object fails on any thread but its own. So the collector's first threshold is out of reach while
one of our threads runs Python, and is the script's again whenever they all wait. Each such change
is one C call, so that no collection and no other thread comes in the middle of it.
"""

from __future__ import annotations

import _thread
import gc
import os
import signal
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from gc import get_threshold, set_threshold
from itertools import repeat, starmap
from operator import itemgetter
from typing import Any

from steptop.system.stand_ins import Unbound

Call = Iterator[Any]  # `next` makes it, with no bytecode run and nothing allocated

_NEVER = 2**31 - 1
_first = itemgetter(0)
_threshold = {True: _NEVER, False: get_threshold()[0]}  # by whether any thread is working
_working: set[int] = set()  # the threads for which collections are held back
_ours: set[int] = set()


def call(function: Callable[..., object], *args: object) -> Call:
    """A call of a C function, to be made later."""
    return starmap(function, [args])


def wait(blocking: Call, *then: Call) -> list[Any]:
    """The results of a call that blocks, and of those to be made as soon as it returns.

    It is not for a call that often raises: making the exception could start a collection.
    """
    me = _thread.get_ident()
    threading._active.pop(me, None)  # type: ignore[attr-defined]  # a stream may have listed us
    before, after = _releasing(), _holding_back()
    try:
        results = _at_once([*before, blocking, *after, *then])
    except BaseException:
        _at_once(_holding_back())
        raise
    return [results[len(before)], *results[len(before) + 1 + len(after) :]]


@contextmanager
def no_collections() -> Iterator[None]:
    if _thread.get_ident() in _working:
        yield
        return
    try:
        _at_once(_holding_back())
        yield
    finally:
        _at_once(_releasing())


def is_ours(thread: int) -> bool:
    return thread in _ours


def count() -> int:
    return len(_ours)


def is_foreign(thread: int) -> bool:
    """Whether ``threading`` did not start it, as it does not start autograd's."""
    known = threading._active.get(thread)  # type: ignore[attr-defined]
    return known is None or isinstance(known, threading._DummyThread)


class Thread:
    """Runs ``work``, which must do all of its waiting through ``wait``."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._running = _thread.allocate_lock()
        self._id = 0

    def start(self) -> None:
        """Raises ``RuntimeError`` where there is no room for a thread."""
        started = _thread.allocate_lock()
        started.acquire()
        with no_collections():
            _thread.start_new_thread(self._run, (started,))
            started.acquire()

    def is_alive(self) -> bool:
        return self._id in _ours

    def is_current(self) -> bool:
        return self._id == _thread.get_ident()

    def join(self, timeout_s: float) -> None:
        if self._running.acquire(timeout=timeout_s):
            self._running.release()

    def _run(self, started: _thread.LockType) -> None:
        self._running.acquire()
        try:
            try:
                _at_once(_holding_back())
                # A signal that lands here would not wake the script's main thread.
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                self._id = _thread.get_ident()
                _ours.add(self._id)
                _place_stand_ins()
            finally:
                started.release()
            wait(call(int))
            self._work()
        finally:
            _ours.discard(self._id)
            self._id = 0
            _place_stand_ins()
            _at_once([*_releasing(), call(self._running.release)])


def _at_once(calls: list[Call]) -> list[Any]:
    return list(map(next, calls))


def _holding_back() -> list[Call]:
    me = _thread.get_ident()
    spare = [(me, me, me)]  # freed for get_threshold to reuse: a new tuple could start a collection
    seen: list[object] = []
    return [
        call(spare.clear),
        map(seen.append, call(get_threshold)),
        call(set_threshold, _NEVER),
        call(_working.add, me),
        _keeping(seen),
    ]


def _releasing() -> list[Call]:
    return [
        call(_working.discard, _thread.get_ident()),
        _keeping(call(get_threshold)),
        map(set_threshold, map(_threshold.__getitem__, map(bool, [_working]))),
    ]


def _keeping(seen: Iterable[Any]) -> Call:
    """Keeps a threshold that the script has set with gc's own function."""
    return call(_threshold.update, zip(repeat(False), filter(_NEVER.__ne__, map(_first, seen))))


@Unbound
@wraps(get_threshold)
def _get_scripts_threshold() -> tuple[int, ...]:
    with no_collections():
        return _threshold[False], *get_threshold()[1:]


@Unbound
@wraps(set_threshold)
def _set_scripts_threshold(first: int, /, *older: int) -> None:
    (first,) = array("i", [first])  # it refuses what gc refuses
    with no_collections():
        set_threshold(_NEVER, *older)
        _threshold[False] = first


def _place_stand_ins() -> None:
    """While our threads live, gc shows and takes the script's threshold, not the one in force."""
    for own, stand_in in (
        (get_threshold, _get_scripts_threshold),
        (set_threshold, _set_scripts_threshold),
    ):
        if getattr(gc, own.__name__) in (own, stand_in):
            setattr(gc, own.__name__, stand_in if _ours else own)


def _after_fork() -> None:
    _ours.clear()
    _working.clear()
    _place_stand_ins()
    _at_once(_releasing())


os.register_at_fork(after_in_child=_after_fork)
