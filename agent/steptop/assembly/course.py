"""Ties what an agent saw of the run's course to the steps in which it happened.

Notes arrive before their step is settled, and a loss on a device long after it.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from steptop.assembly.losses import LossCurves, Streak
from steptop.protocol import entries as e
from steptop.protocol import phases, values
from steptop.protocol.messages import IndicesNote, ValuesNote

KEPT_STEPS = 20_000
MAX_WAITING = 200_000
KEPT_PASSES = 8


class PastStep(Struct, gc=False):
    """A stretch of a training loop."""

    end_us: int
    number: int
    loop: int
    pass_id: int
    batch: int  # within its pass, from 1; 0 if it is unknown


class CourseFollower:
    """Passes a rank's stretches on, with their numbers, losses, counts and saves among them."""

    def __init__(self, rank: int, origin_ns: int, emit: Callable[[e.Entry], None]) -> None:
        self._rank, self._origin_ns, self._emit = rank, origin_ns, emit
        self._values: deque[tuple[int, int, float]] = deque(maxlen=MAX_WAITING)
        self._numbers: deque[tuple[int, int]] = deque(maxlen=MAX_WAITING)
        self._notes: deque[e.Count | e.Saved] = deque(maxlen=MAX_WAITING)
        self._steps: list[PastStep] = []
        self._trains: set[int] = set()
        self._indices: dict[int, IndicesNote] = {}
        self._curves, self._streak = LossCurves(rank, emit), Streak()
        self._first_bad: e.NotFinite | None = None
        self.backward_site = self._number = self._end_us = 0
        self._finds_loss = False

    def add_values(self, note: ValuesNote) -> None:
        flat = iter(note.values)
        for at_ns, kind, value in zip(flat, flat, flat, strict=False):
            at_us = (int(at_ns) - self._origin_ns) // 1000
            if kind == values.NUMBER:
                self._numbers.append((at_us, int(value)))
            else:
                self._values.append((at_us, int(kind), float(value)))

    def add_logged(self, entry: e.Logged) -> None:
        if not self._finds_loss and "loss" in entry.values:
            self._values.append((entry.at_us, values.LOGGED_LOSS, entry.values["loss"]))

    def add_indices(self, note: IndicesNote) -> None:
        self._indices[note.pass_id] = note
        if len(self._indices) > KEPT_PASSES:
            del self._indices[next(iter(self._indices))]

    def add_note(self, note: e.Count | e.Saved) -> None:
        self._notes.append(note)

    def add_stretch(self, stretch: e.Stretch, batch: int) -> None:
        """The loss goes first, so that a viewer that stands at a step knows of its NaN."""
        self._end_us = stretch.start_us + sum([span.host_us for span in stretch.spans])
        if stretch.loop not in self._trains and stretch.loop and _trains(stretch):
            self._trains.add(stretch.loop)
        if stretch.loop in self._trains:
            if stretch.step:
                self._give_number()
            past = PastStep(self._end_us, self._number, stretch.loop, stretch.pass_id, batch)
            self._steps.append(past)
            if len(self._steps) > 2 * KEPT_STEPS:
                del self._steps[:KEPT_STEPS]
        self._read_values(self._end_us)
        self._emit(stretch)
        self._pass_notes(self._end_us)

    def advance(self, everything: bool = False) -> None:
        self._read_values(math.inf if everything else self._end_us)
        self._pass_notes(math.inf if everything else self._end_us)
        self._curves.flush(None if everything else self._end_us)

    def _give_number(self) -> None:
        given = []
        while self._numbers and self._numbers[0][0] <= self._end_us:
            given.append(self._numbers.popleft()[1])
        self._number += 1
        if given and given[0] != self._number:
            self._number = given[0]
            self._emit(e.StepNumber(self._rank, self._number))

    def _pass_notes(self, until_us: float) -> None:
        while self._notes and self._notes[0].at_us <= until_us:
            note = self._notes.popleft()
            if isinstance(note, e.Saved):
                note.step = self._number
            self._emit(note)

    def _read_values(self, until_us: float) -> None:
        waiting, streak = self._values, self._streak
        while waiting and waiting[0][0] <= until_us:
            at_us, kind, value = waiting.popleft()
            if kind in (values.LOSS, values.SCALED_LOSS):
                self._finds_loss = True
                self._judge(at_us, value, kind == values.SCALED_LOSS)
                if math.isfinite(value) or streak.alarmed:
                    self._curves.add_loss(at_us, value)
            elif kind == values.LOGGED_LOSS:
                if not self._finds_loss:
                    self._judge(at_us, value, scaled=False)
            elif kind == values.SCALED_NORM:
                if math.isfinite(value):  # or the scaler skips the step
                    self._curves.add(at_us, values.NORM, value)
            else:
                if kind == values.SCALER_UPDATE:
                    streak.end_scaled_update()
                self._curves.add(at_us, kind, value)

    def _judge(self, at_us: int, loss: float, scaled: bool) -> None:
        streak = self._streak
        if not (math.isfinite(loss) or streak.bad or streak.alarmed):
            self._first_bad = self._not_finite(at_us, loss, scaled)
        if streak.add(loss, scaled) and self._first_bad:
            self._emit(replace(self._first_bad, recovered=not streak.alarmed))

    def _not_finite(self, at_us: int, loss: float, scaled: bool) -> e.NotFinite:
        entry = e.NotFinite(self._rank, at_us, math.isnan(loss), scaled, site=self.backward_site)
        place = bisect_left(self._steps, at_us, key=lambda step: step.end_us)
        if place < len(self._steps):
            step = self._steps[place]
            entry.step, entry.loop = step.number or None, step.loop
            known = self._indices.get(step.pass_id)
            if known and 0 <= step.batch - known.first < len(known.batches):
                entry.indices = known.batches[step.batch - known.first]
        elif self._steps:
            entry.step, entry.loop = self._number, self._steps[-1].loop
        return entry


def _trains(stretch: e.Stretch) -> bool:
    spans = stretch.spans
    return bool(stretch.optimizer_steps) or any(span.phase == phases.BACKWARD for span in spans)
