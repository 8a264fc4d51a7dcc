"""Times boundaries with device events: CUDA, ROCm, XPU and the like, but never MPS."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import torch

from steptop.protocol import marks
from steptop.tracer.clocks.base import MAX_LOGGED, OnValue, OnValues, Windows, needs_reading
from steptop.tracer.clocks.overflow import Overflow

if TYPE_CHECKING:
    from steptop.protocol.entries import Timing

POOL = 512
BUDGET = 0.008  # of the run's time; the rest of 1% is for the marks that are not timed
SAVINGS_NS = 5_000_000
ANCHOR_EVERY_NS = 5_000_000_000
ANCHOR_SHARE = 0.005  # of the time since the last try
FIRST_ANCHOR_NS = 250_000_000
FIRST_ANCHOR_TRIES = 4
TIGHT_NS = 1_000_000
POLL_S = 0.0001
DRIFT = 1e-4  # more than two quartz clocks differ by


class Alignment:
    """Puts a chain of short device intervals on the host's clock.

    An event finishes after it was recorded and after each poll that found it unfinished, and before
    the poll that found it finished. The offset is the latest of the lower bounds, which is exact
    whenever the device has caught up or a poll came just before the end. It is let sink slowly, so
    that it follows drift both ways.
    """

    def __init__(self) -> None:
        self._at_ns = 0.0

    def place(self, elapsed_ns: float, after_ns: int, before_ns: int) -> int:
        self._at_ns = min(max(self._at_ns + elapsed_ns * (1 - DRIFT), after_ns), before_ns)
        return round(self._at_ns)


class EventClock:
    timing: Timing = "events"
    fetches_launch = False

    def __init__(
        self,
        backend: Any,
        device: Any,
        stamps: list[int],
        report: OnValue,
        is_capturing: Callable[[], bool],
    ) -> None:
        self.readings: deque[tuple[int, int]] = deque()
        self.overflow = Overflow[Any](torch.fmin, torch.maximum)
        self._backend, self._device, self._stamps, self._report = backend, device, stamps, report
        self._is_capturing = is_capturing
        self._current_stream = getattr(backend, "current_stream", lambda device: None)
        self._stream = self._current_stream(device)  # the one that the model runs on
        self._strays: set[int] = set()  # model calls on other streams, since the last on that one
        self._events: list[Any] = []  # all, so that none is ever freed
        self._free: list[Any] = []
        self._pending: deque[tuple[int, Any]] = deque()
        self._logged: deque[tuple[Any, str, int, Any]] = deque()
        self._fetched: deque[tuple[Any, Any, OnValues]] = deque()
        self._previous: Any = None
        self._unfinished_ns = 0  # when the oldest pending event was last found unfinished
        self._stamping_ns: int | None = None
        self._alignment = Alignment()
        self._windows = Windows(lambda: self._savings_ns > 0)
        self._savings_ns = float(SAVINGS_NS)
        self._saved_at_ns = perf_counter_ns()
        self._least_cost_ns = float("inf")
        self._anchor_due_ns = 0
        self._anchor_wait_ns = FIRST_ANCHOR_NS
        self._tries_left = FIRST_ANCHOR_TRIES

    @property
    def unread_ns(self) -> int | None:
        stamping_ns = self._stamping_ns
        try:
            return self._pending[0][0]
        except IndexError:
            return stamping_ns

    def mark(self, word: int) -> None:
        now_ns = self._stamping_ns = perf_counter_ns()
        self._stamps.extend((now_ns, word))
        earned_ns = (now_ns - self._saved_at_ns) * BUDGET
        self._savings_ns, self._saved_at_ns = min(self._savings_ns + earned_ns, SAVINGS_NS), now_ns
        wanted = self._windows.covers(word) or self._savings_ns > SAVINGS_NS / 2
        if wanted and needs_reading(word, self.fetches_launch):
            if not self._is_capturing():
                if word & marks.CODE in marks.MODEL_CODES:
                    self._follow_stream(word)
                if len(self._pending) < POOL:
                    self._pending.append((now_ns, self.record()))  # recording frees the GIL
                self._read()
                self._pay(perf_counter_ns() - now_ns)
                if now_ns >= self._anchor_due_ns:
                    self._anchor()
        elif self._pending and word & marks.CODE != marks.END and not self._is_capturing():
            self._read()
        self._stamping_ns = None

    def log(self, name: str, at_ns: int, tensor: Any) -> None:
        if self._is_capturing():
            return
        if len(self._logged) >= MAX_LOGGED:
            self.overflow.add(name, at_ns, tensor.detach().clone())
        else:
            self._copy([*self.overflow.take(), (name, at_ns, tensor)])

    def fetch(self, vector: Any, deliver: OnValues) -> None:
        if len(self._fetched) < MAX_LOGGED:
            copy = vector.to("cpu", non_blocking=True)
            self._fetched.append((self._record(), copy, deliver))

    def _copy(self, values: list[tuple[str, int, Any]]) -> None:
        for name, at_ns, tensor in values:
            copy = tensor.detach().to("cpu", non_blocking=True)
            self._logged.append((self._record(), name, at_ns, copy))

    def catch_up(self, deadline_s: float) -> None:
        end = time.monotonic() + deadline_s
        while not self._is_capturing():
            self._copy(self.overflow.take())
            self._read()
            if not (self._pending or self._logged or self._fetched) or time.monotonic() >= end:
                return
            time.sleep(0.001)

    def _anchor(self) -> None:
        """Polls the oldest event to its end, for a device that is always behind at boundaries.

        The work queued after that event keeps the device busy meanwhile.
        """
        began_ns, waiting = perf_counter_ns(), len(self._pending)
        while waiting and len(self._pending) == waiting:
            if perf_counter_ns() - began_ns >= self._anchor_wait_ns:
                break
            time.sleep(POLL_S)
            self._read()
        self._tries_left -= 1
        finished = waiting and len(self._pending) < waiting
        if finished and self._tries_left > 0 and perf_counter_ns() - self._unfinished_ns > TIGHT_NS:
            return  # this thread lost its core at that very moment
        self._tries_left = 0
        rest_ns = max(ANCHOR_EVERY_NS, 2 * (perf_counter_ns() - began_ns) / ANCHOR_SHARE)
        self._anchor_due_ns = began_ns + int(min(rest_ns, 200 * ANCHOR_EVERY_NS))
        self._anchor_wait_ns = int((self._anchor_due_ns - began_ns) * ANCHOR_SHARE)

    def _follow_stream(self, word: int) -> None:
        """Events on two streams are no chain, so all go on one, whichever is current.

        It is that of the latest backward pass, or of a call that repeats with no other between.
        """
        stream = self._current_stream(self._device)
        if stream == self._stream or word & marks.CODE == marks.BACKWARD or word in self._strays:
            self._stream = stream
            self._strays.clear()
        elif len(self._strays) < POOL:
            self._strays.add(word)

    def record(self) -> Any:
        """An event from the pool, on the model's stream."""
        return self._record_on(self._stream)

    def between_ns(self, first: Any, second: Any) -> float:
        """Of two finished events from ``record``, which return to the pool."""
        with self._on_device():
            elapsed_ms: float = first.elapsed_time(second)
        self._free += first, second
        return elapsed_ms * 1e6

    def _record(self) -> Any:
        return self._record_on(self._current_stream(self._device))

    def _record_on(self, stream: Any) -> Any:
        if not self._free:
            self._events.append(self._backend.Event(enable_timing=True))
            self._free.append(self._events[-1])
        event = self._free.pop()
        event.record(stream)
        return event

    def _read(self) -> None:
        with self._on_device():
            while self._pending:
                recorded_ns, event = self._pending[0]
                polled_ns = perf_counter_ns()
                if not event.query():
                    self._unfinished_ns = polled_ns
                    break
                elapsed_ms = self._previous.elapsed_time(event) if self._previous else 0.0
                after_ns = max(recorded_ns, self._unfinished_ns)
                passed_ns = self._alignment.place(elapsed_ms * 1e6, after_ns, perf_counter_ns())
                self.readings.append((recorded_ns, passed_ns))
                self._pending.popleft()
                if self._previous:
                    self._free.append(self._previous)
                self._previous = event
            while self._logged and self._logged[0][0].query():
                event, name, at_ns, copy = self._logged.popleft()
                self._free.append(event)
                self._report(name, at_ns, float(copy))
            while self._fetched and self._fetched[0][0].query():
                event, copy, deliver = self._fetched.popleft()
                self._free.append(event)
                deliver(copy.tolist())

    def _on_device(self) -> AbstractContextManager[object]:
        """Before torch 2.4, reading an event creates a context on whichever GPU is current."""
        backend = self._backend
        if hasattr(backend, "device") and backend.current_device() != self._device.index:
            guard: AbstractContextManager[object] = backend.device(self._device)
            return guard
        return nullcontext()

    def _pay(self, cost_ns: int) -> None:
        """What is far dearer than usual is the scheduler's doing, and not ours to save for."""
        self._least_cost_ns = min(self._least_cost_ns * 1.001, cost_ns)
        self._savings_ns -= min(cost_ns, 8 * self._least_cost_ns)
