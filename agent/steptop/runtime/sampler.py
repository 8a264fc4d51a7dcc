"""Looks at the training thread's stack. No frame outlives a call here: it keeps tensors alive."""

from __future__ import annotations

import gc
import operator
import sys
import threading
from collections.abc import Callable
from time import perf_counter_ns
from types import FrameType
from typing import Any, cast

from steptop.runtime.calls import kind_of_call
from steptop.runtime.sites import Sites, outward
from steptop.wire.entries import COPY, PLAIN, QUEUED, READBACK, WAITING
from steptop.wire.messages import IN_FORWARD, MAYBE_READBACK, PAUSED, TAKING

NOT_MODELS = (
    "torchvision.transforms", "torchaudio.transforms", "kornia.augmentation", "torchmetrics",
)  # fmt: skip
_DEBUGGER_WAITS = frozenset({"interaction", "do_wait_suspend", "_do_wait_suspend"})
_DECISIVE = frozenset({COPY, QUEUED, READBACK, PAUSED, TAKING})
_DEEPEST_CALL = 12  # frames below the user's that are read for the kind of call


def sample(thread: int, sites: Sites) -> tuple[int, int, int] | None:
    """The time, the user's line, and the kind of call."""
    at_ns, frame = perf_counter_ns(), _current_frames().get(thread)
    # The thread may run on while source is read, so its position is noted first.
    places, users, in_forward = [], None, False
    while frame is not None:
        code = frame.f_code
        if code.co_name in _DEBUGGER_WAITS and "db" in code.co_filename.replace("pydevd", "db"):
            return at_ns, 0, PAUSED
        if code.co_name == "forward":  # the outermost decides
            in_forward = not str(frame.f_globals.get("__name__")).startswith(NOT_MODELS)
        if users is None:
            places.append((code, max(frame.f_lasti, 0), frame.f_lineno or 0))
            users = places[-1] if sites.is_users(frame) else None
        frame = frame.f_back
    if not places:
        return None
    site = sites.at(users[0].co_filename, users[2], users[0].co_name) if users else 0
    kinds = [kind_of_call(*place) for place in places[:_DEEPEST_CALL]]
    outermost = kind_of_call(*places[-1])
    for kind in (outermost, *reversed(kinds)):
        if kind in _DECISIVE:
            return at_ns, site, kind
    if in_forward:
        return at_ns, site, IN_FORWARD
    if MAYBE_READBACK in (outermost, kinds[0]):
        return at_ns, site, MAYBE_READBACK
    return at_ns, site, WAITING if kinds[0] == WAITING else PLAIN


def stack(thread: int, sites: Sites) -> list[int]:
    return sites.stack(sites.places(_current_frames().get(thread)))


def others_run_users_code(sites: Sites) -> bool:
    """Whether a thread besides this one may be using the device."""
    frames = _current_frames()
    del frames[threading.get_ident()]
    return any(sites.is_users(one) for frame in frames.values() for one in outward(frame))


def _current_frames() -> dict[int, FrameType]:
    """Python 3.11 may collect garbage in it while it holds the lock on its list of threads.

    A finalizer that then lets go of the GIL, as a tensor's does, can deadlock the process.
    """
    if sys.version_info >= (3, 11) and sys.version_info < (3, 12) and gc.isenabled():
        # In one call, so that no other thread finds the garbage collector off.
        # In no variable, since they include this frame: that cycle would keep them all alive.
        calls: list[Callable[[], Any]] = [gc.disable, sys._current_frames, gc.enable]
        return cast("dict[int, FrameType]", list(map(operator.call, calls))[1])
    return sys._current_frames()
