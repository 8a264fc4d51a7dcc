"""The spans of a step that is not yet over, and the loops and passes that steps belong to."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from steptop.wire import phases
from steptop.wire.entries import MEASURED, Span

MAX_AHEAD = 1024
MAX_SPANS = 24


@dataclass(eq=False)
class Loop:
    id: int
    steps: int = 0
    has_model: bool = False
    trains: bool = False
    explicit: bool = False  # the script ends its steps itself


@dataclass(eq=False)
class Pass:
    id: int
    loop: Loop
    batch_size: int | None = None
    length: int | None = None
    by_hand: bool = False
    batches: int = 0
    waiting: deque[int] = field(default_factory=lambda: deque(maxlen=MAX_AHEAD))  # their sizes
    depth: int = 0  # how many it had fetched before its first model call
    batch_first: bool = True
    foreign: bool = False  # another thread reads it
    ended: bool = False
    exhausted: bool = False

    def add_batch(self, leading: int) -> None:
        """A leading dimension counts samples only if the first batch bears that out."""
        if self.batch_size and not self.batches:
            self.batch_first = leading == self.batch_size or self.length == 1
        if self.batch_size and not (self.batch_first and 0 < leading <= self.batch_size):
            leading = self.batch_size
        self.batches += 1
        self.waiting.append(leading)


@dataclass(eq=False)
class Draft:
    spans: list[Span] = field(default_factory=list)
    basis: int = MEASURED
    passes: list[Pass] = field(default_factory=list)  # the first is the step's own
    samples: int = 0
    has_model: bool = False
    work_end: int = 0  # spans up to its last model call or batch
    root: int = 0  # the word of its first model call
    backwards: int = 0
    learning: bool = False  # a forward pass awaits its backward
    optimizer_at: list[int] = field(default_factory=list)
    was_split: bool = False  # it began at a repeated model call, not at a fetch
    # Without a DataLoader: its loop, once known, and the calls of each model as
    # (work_end, number of spans, backwards) at that moment.
    own: Pass | None = None
    calls: dict[int, list[tuple[int, int, int]]] = field(default_factory=dict)

    def cut(self, end: int) -> Draft:
        """Keeps the spans before ``end``, and returns a new draft of the others."""
        rest = Draft(self.spans[end:])
        rest.optimizer_at = [at - end for at in self.optimizer_at if at >= end]
        if rest.optimizer_at or end < self.work_end:
            rest.basis, rest.work_end = self.basis, self.work_end - end
            self.optimizer_at = [at for at in self.optimizer_at if at < end]
        del self.spans[end:]
        return rest

    def join(self, later: Draft) -> None:
        self.optimizer_at += [at + len(self.spans) for at in later.optimizer_at]
        self.spans += later.spans
        self.passes += [one for one in later.passes if one not in self.passes]


def compacted(spans: list[Span]) -> list[Span]:
    if len(spans) <= MAX_SPANS:
        return spans
    merged: dict[tuple[str, int, int], Span] = {}
    for span in spans:
        first = merged.setdefault((span.phase, span.ref, span.call), span)
        if first is not span:
            first.host_us += span.host_us
            first.cost_us += span.cost_us
            first.busy_us += span.busy_us
    return list(merged.values())


def as_setup(spans: list[Span]) -> list[Span]:
    for span in spans:
        if span.phase in (phases.OTHER, phases.TRANSFER):
            span.phase, span.ref, span.call = phases.SETUP, 0, 0
    return spans
