"""Finds the thread of the job that keeps the training thread waiting for the GIL. Linux only.

When a sample had to wait for the GIL, somebody held it. The threads' CPU clocks tell who.
"""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress

from steptop.protocol.entries import WAITING, GilHeld
from steptop.protocol.messages import TAKING, Dated
from steptop.tracer import stacks
from steptop.tracer.call_classifier import kind_of_call
from steptop.tracer.core import tracer
from steptop.tracer.sampler import Taken
from steptop.tracer.sites import Sites
from steptop.tracer.stacks import Position

LONG_WAIT_NS = 1_000_000
BUSIER = 1.5  # than the training thread, which may itself be the holder
MAX_THREADS = 64
FOLLOWED = 10  # samples after a long wait, for which the clocks are read
WEIGHT = 0.05  # of a sample in the running shares
CONTENDED = 0.5  # of the samples wait


class GilLoss:
    """The training thread's time off its core, where another thread's hold on the GIL shows."""

    def __init__(self) -> None:
        self._waited_share = self._own_share = 0.0
        self._unbooked_ns = 0

    def since_last(self, waited: bool, wall_ns: int, own_ns: int, others_ns: list[int]) -> int:
        """Takes the CPU times between two samples. Only one that waited shows the holder's line."""
        self._waited_share += WEIGHT * (waited - self._waited_share)
        self._own_share += WEIGHT * (own_ns / max(wall_ns, 1) - self._own_share)
        lost_ns = max(min(wall_ns - own_ns, sum(others_ns)), 0)
        # The GIL is taken for more of the time than the training thread runs at all.
        if self._waited_share > max(CONTENDED, BUSIER * self._own_share):
            self._unbooked_ns += lost_ns
        else:
            self._unbooked_ns = lost_ns if waited and max(others_ns) > BUSIER * own_ns else 0
        booked_ns = self._unbooked_ns if waited else 0
        self._unbooked_ns -= booked_ns
        return booked_ns


class BusyThreads:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._left = self._at_ns = 0
        self._loss = GilLoss()
        self._clocks: dict[int, int] = {}  # by thread id
        self._held: list[tuple[int, str, int, list[Position], Position]] = []

    def keep(self, taken: Taken) -> None:
        """Right after a sample."""
        waited = taken.waited_ns > LONG_WAIT_NS and sys.platform == "linux"
        self._left = FOLLOWED if waited else self._left - 1
        alive = threading.enumerate()[:MAX_THREADS] if self._left > 0 else []
        before, self._clocks = self._clocks, _cpu_ns(alive) if len(alive) > 1 else {}
        wall_ns, self._at_ns = taken.at_ns - self._at_ns, taken.at_ns
        used = {key: now - before[key] for key, now in self._clocks.items() if key in before}
        own_ns = used.pop(tracer.training_thread, None)
        if not (used and taken.positions) or own_ns is None:
            self._loss = GilLoss()
        elif lost_ns := self._loss.since_last(waited, wall_ns, own_ns, [*used.values()]):
            busiest = max(used, key=used.__getitem__)
            name = next(str(thread.name) for thread in alive if thread.ident == busiest)
            self._held.append(
                (taken.at_ns, name, lost_ns, stacks.read(busiest), taken.positions[0])
            )

    def tell(self) -> None:
        held, self._held, sites = self._held, [], self._sites
        for at_ns, name, lost_ns, positions, (code, offset, line) in held:
            # A training thread that sleeps, or waits for that thread's work, wants no GIL.
            if positions and kind_of_call(code, max(offset, 0), line or 0) not in (WAITING, TAKING):
                users = (each for each in positions if sites.is_users(each[0].co_filename))
                known = (each for each in positions if sites.is_third_party(each[0].co_filename))
                code, _, line = next(users, None) or next(known, positions[0])
                site = sites.at(code.co_filename, line or 0, code.co_name)
                tracer.notes.append(Dated(at_ns, GilHeld(0, 0, name, site, lost_ns // 1000)))


def _cpu_ns(alive: list[threading.Thread]) -> dict[int, int]:
    """By the kernel's id for a thread's clock. Asking pthreads can crash once a thread is gone."""
    clocks = {}
    for thread in alive:
        if thread.ident and thread.native_id:
            with suppress(OSError):
                clocks[thread.ident] = time.clock_gettime_ns(~thread.native_id << 3 | 6)
    return clocks
