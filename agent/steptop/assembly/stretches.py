"""Joins the spans of pieces into stretches, in order, so that they tile the rank's time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from steptop.protocol import phases
from steptop.protocol.entries import IMPORTING, MEASURED, Entry, PassEnded, Span, Stretch

MAX_SPANS = 24


class Cut(Struct, gc=False):
    """Where a stretch ends, as a count of pieces, and what it is. It begins at the cut before."""

    end: int
    loop: int = 0
    pass_id: int = 0
    step: bool = False
    samples: int | None = None
    optimizer_steps: int = 0
    setup: bool = False
    borrowed: int = 0  # another loop's pass that gave the batch
    batch: int = 0  # the step's, within its pass and from 1; 0 if it is unknown


class StretchWriter:
    """Takes cuts and spans, each in order. Either may come first: costs wait for the device."""

    def __init__(self, rank: int, start_us: int, emit: Callable[[Entry], None]) -> None:
        self._rank, self._start_us, self._emit = rank, start_us, emit
        self.written: Callable[[Stretch, int], None] = lambda stretch, end_us: None
        self.write: Callable[[Stretch, int], None] = lambda stretch, batch: emit(stretch)
        self._cuts: deque[Cut | PassEnded] = deque()
        self._pieces: deque[tuple[list[Span], int]] = deque()
        self._written = 0  # pieces
        self._needed = 0  # for the first cut
        self._lag_us = 0

    def cut(self, cut: Cut | PassEnded) -> None:
        """The end of a pass keeps its place among the stretches."""
        self._cuts.append(cut)
        if len(self._cuts) == 1:
            self._write_ready()

    def add(self, spans: list[Span], basis: int) -> None:
        self._pieces.append((spans, basis))
        if len(self._pieces) == self._needed:
            self._write_ready()

    def _write_ready(self) -> None:
        cuts = self._cuts
        while cuts:
            cut = cuts[0]
            if not isinstance(cut, Cut):
                self._emit(cut)
            elif cut.end <= self._written + len(self._pieces):
                self._write(cut)
            else:
                self._needed = cut.end - self._written
                return
            cuts.popleft()

    def _write(self, cut: Cut) -> None:
        spans: list[Span] = []
        basis = MEASURED
        for _ in range(cut.end - self._written):
            own, own_basis = self._pieces.popleft()
            spans += own
            basis = own_basis if own_basis > basis else basis
        self._written = cut.end
        if not (spans or cut.step or cut.optimizer_steps):
            return
        for span in spans if cut.setup or cut.borrowed else ():
            if cut.setup and span.phase in (phases.OTHER, phases.TRANSFER, phases.COMMUNICATION):
                span.phase, span.ref, span.call = phases.SETUP, _setup_line(span), 0
            elif cut.borrowed and span.phase in phases.LOADER and span.ref == cut.borrowed:
                span.ref = cut.pass_id
        spans = _compacted(spans)
        stretch = Stretch(
            self._rank, self._start_us, spans, cut.loop, cut.pass_id, cut.step, cut.samples
        )
        stretch.optimizer_steps, stretch.lag_us = cut.optimizer_steps, max(0, self._lag_us)
        stretch.basis = basis
        self.write(stretch, cut.batch)
        for span in spans:
            self._start_us += span.host_us
            self._lag_us += span.cost_us - span.host_us
        self.written(stretch, self._start_us)


def _setup_line(span: Span) -> int:
    return 0 if span.call == IMPORTING else span.ref


def _compacted(spans: list[Span]) -> list[Span]:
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
