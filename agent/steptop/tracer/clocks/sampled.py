"""Times some steps by waiting for the device at each boundary: MPS, and devices without events."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable
from itertools import islice
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import torch

from steptop.protocol import marks
from steptop.tracer.clocks.base import MAX_LOGGED, OnValue, OnValues, Windows, needs_reading
from steptop.tracer.clocks.overflow import Overflow

if TYPE_CHECKING:
    from steptop.protocol.entries import Timing

BUDGET = 0.008
SHORTEST_REST_NS = 500_000_000
SYNCHRONIZE_NS = 200_000  # what one is taken to cost when it has nothing to wait for
RETRY_NS = 50_000_000  # after a window that was given up


class SampledClock:
    timing: Timing = "sampled"
    fetches_launch = False
    unread_ns: int | None = None

    def __init__(
        self,
        synchronize: Callable[[], None],
        is_shared: Callable[[], bool],
        stamps: list[int],
        report: OnValue,
        for_the_job: Callable[[Callable[[], Any]], Any],
        now_ns: Callable[[], int] = perf_counter_ns,
    ) -> None:
        """All waits go through ``for_the_job``, so that what they raise reaches the script.

        While ``is_shared``, there is no wait: the rest of that window is given up.
        """
        self._for_the_job = for_the_job
        self.overflow = Overflow[Any](torch.fmin, torch.maximum)
        self.readings: deque[tuple[int, int]] = deque()  # its waits are marks instead
        self._synchronize, self._is_shared = synchronize, is_shared
        self._stamps, self._report, self._now_ns = stamps, report, now_ns
        self._logged: list[tuple[str, int, Any]] = []
        self._fetched: list[tuple[Any, OnValues]] = []
        self._random = random.Random()
        self._windows = Windows(self._is_due, self._rest)
        self._due_ns: int | None = None
        self._opened_ns: int | None = None
        self._waited_ns = self._count = 0
        self._given_up = False
        self.paused = False

    def mark(self, word: int) -> None:
        try:
            covered = not self.paused and self._windows.covers(word)
            if covered and needs_reading(word, self.fetches_launch):
                self._wait()
        finally:
            self._stamps.extend((self._now_ns(), word))

    def log(self, name: str, at_ns: int, tensor: Any) -> None:
        copy = tensor.detach().reshape(()).to(torch.float32, copy=True)
        if len(self._logged) < MAX_LOGGED:
            self._logged.append((name, at_ns, copy))
        else:
            self.overflow.add(name, at_ns, copy)

    def fetch(self, vector: Any, deliver: OnValues) -> None:
        if len(self._fetched) < MAX_LOGGED:
            self._fetched.append((vector, deliver))

    def catch_up(self, deadline_s: float) -> None:
        """Nothing: no wait on such a device can be given a deadline."""

    def _wait(self) -> None:
        self._given_up = self._given_up or self._is_shared()
        if self._given_up:
            return
        began_ns = self._now_ns()
        self._stamps.extend((began_ns, marks.PROBE))
        self._for_the_job(self._synchronize)
        logged, self._logged = self._logged + self.overflow.take(), []
        self._count += 1 + bool(logged)
        if logged:  # in one read-back
            values = self._for_the_job(torch.stack([tensor for _, _, tensor in logged]).tolist)
            for (name, at_ns, _), value in zip(logged, values, strict=True):
                self._report(name, at_ns, value)
        fetched, self._fetched = self._fetched, []
        if fetched:
            numbers = iter(self._for_the_job(torch.cat([vector for vector, _ in fetched]).tolist))
            for vector, deliver in fetched:
                deliver(list(islice(numbers, len(vector))))
        if self._opened_ns is None:
            self._opened_ns = began_ns
        self._waited_ns += self._now_ns() - began_ns

    def _is_due(self) -> bool:
        return self._due_ns is not None and self._now_ns() >= self._due_ns

    def _rest(self) -> None:
        """A window loses at most the overlap of host and device, which is the lesser of the two."""
        now_ns = self._now_ns()
        host_ns = now_ns - (self._opened_ns or now_ns) - self._waited_ns
        lost_ns = min(host_ns, self._waited_ns) + self._count * SYNCHRONIZE_NS
        # Uneven, so that it cannot fall in step with gradient accumulation.
        rest_ns = max(lost_ns / BUDGET, SHORTEST_REST_NS) * self._random.uniform(1.0, 1.5)
        self._due_ns = now_ns + (RETRY_NS if self._given_up and not self._count else int(rest_ns))
        self._opened_ns, self._waited_ns, self._count, self._given_up = None, 0, 0, False
