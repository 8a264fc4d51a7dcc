"""Says from stack samples what filled the time between probed calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import pairwise

from steptop.assembly.segments import Segment
from steptop.protocol import phases
from steptop.protocol.entries import (
    AWAITS,
    COLLECTIVE,
    COPY,
    IN_FORWARD,
    PLAIN,
    QUEUED,
    READBACK,
    WAITING,
    Span,
)
from steptop.protocol.messages import MAYBE_READBACK, PAUSED, TAKING

Sample = tuple[int, int, int]  # time, site, call
Seen = tuple[int, int]  # site, call

MAX_SAMPLES = 200_000
MAX_POSITIONS = 4096
REMEMBERED = 16
RARE = 0.03  # a read-back in fewer of a forward pass's samples is forgotten
SHORTEST_SIDE_US = 2000  # less than this, beside a read-back, may be the read-back's own
_NOTHING: Seen = (0, PLAIN)


class LineAttribution:
    """Shares the time between phases among the lines that were sampled in it."""

    def __init__(self, in_model: Callable[[int, str], None] = lambda at_us, phase: None) -> None:
        """``in_model`` is told the time and the phase of each sample in a model phase."""
        self._in_model = in_model
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self.on_device = False
        self.prefetched = 0  # the pass that another thread reads for the loop
        self._alike: dict[tuple[int, int, int], deque[Seen]] = {}
        self._sides: dict[tuple[tuple[int, int, int], bool], deque[Seen]] = {}
        self._latest: dict[tuple[int, int], Seen] = {}
        self._readbacks: dict[tuple[int, int], tuple[int, float]] = {}

    def probed(self, segment: Segment) -> Span:
        """The span of a piece whose phase is known."""
        within, host_us = segment.within, segment.end_us - segment.start_us
        span = Span(within.phase, host_us, host_us, within.ref)
        if not (own := self._take(segment)):
            return span
        if 2 * sum(call == PAUSED for _, _, call in own) > len(own):
            return Span(phases.IDLE, host_us, host_us)
        for at_us, _, _ in own if within.phase in phases.MODEL else ():
            self._in_model(at_us, within.phase)
        if self.on_device and within.phase == phases.FORWARD:
            site, share = self._readbacks.get(segment.position, (0, 0.0))
            for _, sampled, call in own:
                waits = call == READBACK and sampled != 0
                weight = 1 / REMEMBERED if site else 1.0
                site, share = sampled if waits else site, share + weight * (waits - share)
            self._readbacks[segment.position] = (site, share) if share > RARE else (0, 0.0)
        return span

    def show_readback(self, segment: Segment, spans: list[Span]) -> None:
        """Splits a forward pass that reads back, once its cost is known, by the time it waited."""
        site, share = self._readbacks.get(segment.position, (0, 0.0))
        if site and spans[0].phase == phases.FORWARD:
            span = spans[0]
            cost_us = min(int(span.cost_us * share), span.cost_us - span.busy_us)
            wait = Span(span.phase, int(span.host_us * share), cost_us, 0, AWAITS)
            span.host_us -= wait.host_us
            span.cost_us -= wait.cost_us
            span.ref, span.call = site, READBACK
            spans.insert(0, wait)

    def split(self, segment: Segment, lag_us: int) -> list[Span]:
        """The spans of a gap. The device was ``lag_us`` behind when it began."""
        host_us, own = segment.end_us - segment.start_us, self._take(segment)
        before, after = segment.position
        kind = (before, after, host_us.bit_length() // 2)
        if not own:
            site, call = self._recall(kind)
            return [self._span(segment, host_us, site, call)]
        for at_us, _, call in own:
            if call == IN_FORWARD and segment.within.phase == phases.OTHER:
                self._in_model(at_us, phases.FORWARD)
        drains_us = segment.start_us + lag_us
        own = [(at, site, _settled(call, at < drains_us)) for at, site, call in own]
        self._remember(kind, own)
        if self.on_device and segment.start_us < drains_us < segment.end_us:
            self._fill_sides(kind, own, segment, drains_us)
        spans, start_us = [], segment.start_us
        for (at_us, site, call), (next_us, *following) in pairwise(own):
            if [site, call] != following:
                cut_us = (at_us + next_us) // 2
                if self.on_device and call == READBACK and at_us < drains_us:
                    cut_us = min(drains_us, next_us)  # it ends as the queue empties
                elif self.on_device and call == COPY:
                    cut_us = min(max(cut_us, drains_us), next_us)
                spans.append(self._span(segment, cut_us - start_us, site, call))
                start_us = cut_us
        spans.append(self._span(segment, segment.end_us - start_us, *own[-1][1:]))
        return spans

    def _take(self, segment: Segment) -> list[Sample]:
        samples, own = self.samples, []
        while samples and samples[0][0] <= segment.end_us:
            sample = samples.popleft()
            if sample[0] >= segment.start_us:
                own.append(sample)
        return own

    def _remember(self, kind: tuple[int, int, int], own: list[Sample]) -> None:
        if len(self._alike) > MAX_POSITIONS:
            self._alike.clear()
            self._sides.clear()
            self._latest.clear()
            self._readbacks.clear()
        alike = self._alike.setdefault(kind, deque(maxlen=REMEMBERED))
        alike.extend((site, call) for _, site, call in own[:REMEMBERED] if call != PAUSED)
        for _, site, call in own:
            if call in (COPY, QUEUED, IN_FORWARD):
                self._latest[kind[:2]] = (site, call)

    def _fill_sides(
        self, kind: tuple[int, int, int], own: list[Sample], segment: Segment, drains_us: int
    ) -> None:
        """A read-back ends as the queue empties. If one side of that moment has no sample, it
        borrows one from gaps like this, so that neither line is charged with the other's time.
        """
        before, after = (
            self._sides.setdefault((kind, late), deque(maxlen=REMEMBERED)) for late in (False, True)
        )
        for at_us, site, call in own:
            if call != PAUSED:
                (before if at_us < drains_us else after).append((site, call))
        if own[0][0] >= drains_us and drains_us - segment.start_us >= SHORTEST_SIDE_US:
            before.rotate()
            if before and before[0][1] == READBACK:
                own.insert(0, (segment.start_us, *before[0]))
        elif own[-1][0] < drains_us and segment.end_us - drains_us >= SHORTEST_SIDE_US:
            after.rotate()
            if after and own[-1][2] == READBACK:
                own.append((segment.end_us, *after[0]))

    def _recall(self, kind: tuple[int, int, int]) -> Seen:
        """A gap too short for a sample goes, in turn, to the lines seen in gaps like it.

        Failing that, to a copy at its position: how long that takes depends on the queue.
        """
        if alike := self._alike.get(kind):
            alike.rotate()
            return alike[0]
        return self._latest.get(kind[:2], _NOTHING)

    def _span(self, segment: Segment, host_us: int, site: int, call: int) -> Span:
        phase = segment.within.phase
        if call == PAUSED:
            return Span(phases.IDLE, host_us, host_us)
        if call == COLLECTIVE:
            return Span(phases.COMMUNICATION, host_us, host_us, site, call)
        if call in (COPY, QUEUED, READBACK) and not self.on_device:
            call = PLAIN
        if phase == phases.OTHER:
            if call in (COPY, QUEUED):
                phase = phases.TRANSFER
            elif call == IN_FORWARD:
                return Span(phases.FORWARD, host_us, host_us, 0, call)
            elif call == TAKING and self.prefetched:
                return Span(phases.DATA, host_us, host_us, self.prefetched)
        elif phase in phases.LOADER:  # the user's own phase of that name: a ref would be a pass
            site = 0
        call = WAITING if call == TAKING else PLAIN if call == IN_FORWARD else call
        return Span(phase, host_us, host_us, site, call)


def _settled(call: int, device_is_behind: bool) -> int:
    """Such a call is too quick to be sampled, unless it waits for the device."""
    if call == MAYBE_READBACK:
        return READBACK if device_is_behind else PLAIN
    return call
