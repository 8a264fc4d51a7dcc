"""Turns finished drafts into stretches, in order, so that they tile the rank's time."""

from __future__ import annotations

from collections.abc import Callable

from steptop.timeline.drafts import Draft, Pass, as_setup, compacted
from steptop.wire.entries import Entry, Stretch

LOOK_AHEAD_US = 1_000_000
MOST_HELD = 256


class Releases:
    """A batch that no model call follows is held for a while.

    It is a step of a loop that only loads, unless it turns out to have been fetched ahead.
    """

    def __init__(self, rank: int, start_us: int, emit: Callable[[Entry], None]) -> None:
        self.steps = self.train_steps = 0
        self.held: list[Draft] = []
        self._rank, self.start_us, self._emit = rank, start_us, emit
        self._lag_us = 0
        self._held_us = 0
        self.in_setup = True

    def hold(self, draft: Draft, now_us: int) -> None:
        loop = draft.passes[0].loop
        if not self.held:
            self._held_us = now_us
        self.held.append(draft)
        if (loop.steps and not loop.has_model) or len(self.held) > MOST_HELD:
            self.release_held()

    def age(self, now_us: int) -> None:
        stale = self.held and now_us - self._held_us > LOOK_AHEAD_US
        if stale and not self.held[0].passes[0].loop.has_model:
            self.release_held()

    def take_held(self, draft: Draft) -> Draft:
        first, *others = *self.held, draft
        self.held = []
        for other in others:
            first.join(other)
        return first

    def release_held(self) -> None:
        held, self.held = self.held, []
        for draft in held:
            if draft.passes[0].loop.has_model:  # skipped, or left over when a zip() ended
                self.between(draft)
            else:
                draft.samples = sum(one.waiting.popleft() for one in draft.passes if one.waiting)
                self.step(draft, draft.passes[0])

    def step(self, draft: Draft, one: Pass) -> None:
        if self.held:
            self.release_held()
        loop = one.loop
        loop.steps += 1
        loop.has_model |= draft.has_model
        loop.trains |= bool(draft.backwards or draft.optimizer_at)
        self.steps += 1
        self.train_steps += loop.trains
        # A first look at one batch, before the model is built, does not end the setup.
        self.in_setup &= loop.steps < 2 and not loop.trains
        self._release(draft, one, True)

    def between(self, draft: Draft, one: Pass | None = None) -> None:
        """Time that is no step: outside loops, or with ``one`` the unfinished part of a step."""
        if self.held:
            self.release_held()
        if draft.spans:
            if self.in_setup and one is None:
                as_setup(draft.spans)
            self._release(draft, one, False)

    def _release(self, draft: Draft, one: Pass | None, is_step: bool) -> None:
        spans = compacted(draft.spans)
        self._emit(
            Stretch(
                self._rank,
                self.start_us,
                spans,
                one.loop.id if one else 0,
                one.id if one else 0,
                is_step,
                draft.samples or None if is_step else None,
                len(draft.optimizer_at),
                max(0, self._lag_us),
                draft.basis,
            )
        )
        for span in spans:
            self.start_us += span.host_us
            self._lag_us += span.cost_us - span.host_us
