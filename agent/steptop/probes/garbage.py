"""The garbage collector's pauses."""

from __future__ import annotations

import gc
from collections import deque
from functools import partial
from itertools import accumulate
from time import perf_counter_ns
from typing import Any

from steptop.probes.dynamo import is_compiling
from steptop.probes.patches import Function, Patches
from steptop.runtime.recorder import guarded, recorder
from steptop.wire.entries import Collections
from steptop.wire.messages import Message

OLDEST_GENERATION = 2

Totals = tuple[int, int]  # a count, and nanoseconds


class Stopwatch:
    """Its callback is made of C functions alone.

    A signal that comes during a collection is handled in the first Python code to run. In a
    callback, its KeyboardInterrupt or SystemExit would be printed and ignored.
    """

    def __init__(self) -> None:
        self._sums = {moment: deque([(0, 0)], maxlen=1) for moment in ("start", "stop")}
        adders = {}
        for moment, latest in self._sums.items():
            sums = enumerate(accumulate(iter(perf_counter_ns, None)), 1)
            adders[moment] = property(partial(next, map(latest.append, sums)))
        # It is called with the moment's name, and reading that attribute adds the time to its sum.
        self.callback: Function = partial(getattr, type("Moments", (), adders)())

    def totals(self) -> Totals | None:
        """None during a collection."""
        (started, starts_ns), (stopped, stops_ns) = self._sums["start"][0], self._sums["stop"][0]
        return (stopped, stops_ns - starts_ns) if started == stopped else None


class Pauses:
    def __init__(self) -> None:
        self._stopwatch = Stopwatch()
        self._told: Totals = (0, 0)
        self._asked_for = False  # the script is in gc.collect()

    def install(self, patches: Patches) -> None:
        gc.callbacks.append(self._stopwatch.callback)
        patches.on_removal(self._remove)
        patches.wrap(gc, "collect", self._located)

    def _remove(self) -> None:
        if self._stopwatch.callback in gc.callbacks:
            gc.callbacks.remove(self._stopwatch.callback)

    def forget(self) -> None:
        self._told = self._stopwatch.totals() or self._told

    def fill(self, message: Message) -> None:
        self._tell(self._stopwatch.totals(), explicit=False)

    def _located(self, original: Function) -> Function:
        def timed_call(generation: int = OLDEST_GENERATION) -> Any:
            if is_compiling() or generation != OLDEST_GENERATION or not recorder.owner:
                return original(generation)
            self._tell(self._stopwatch.totals(), explicit=False)
            try:
                self._asked_for = True
                found = original(generation)
                self._tell(self._stopwatch.totals(), explicit=True)
                return found
            finally:
                self._asked_for = False

        return timed_call

    @guarded
    def _tell(self, totals: Totals | None, explicit: bool) -> None:
        if totals and totals > self._told and explicit == self._asked_for:
            (count, pause_ns), self._told = self._told, totals
            site = recorder.sites.caller() if explicit else 0
            pause_us = (totals[1] - pause_ns) // 1000
            recorder.notes.append(Collections(0, totals[0] - count, pause_us, site, bool(site)))
