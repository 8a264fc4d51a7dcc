"""Works out what each span cost on an asynchronous device.

All follows from the lag, which is how far the device is behind the host: a span costs its host time
plus the change in lag. Where the lag was not measured, the queue is simulated with the work that
the same position had in the latest measured steps.
"""

from __future__ import annotations

from collections import deque

from steptop.assembly.segments import Segment
from steptop.protocol import marks, phases
from steptop.protocol.entries import COPY, ESTIMATED, HOST_ONLY, MEASURED, QUEUED, READBACK, Span
from steptop.protocol.messages import CopyTime

LATENCY_US = 100  # a device that has caught up still answers this much later
REMEMBERED = 5
MAX_POSITIONS = 4096
LOOKS_AT_COPIES = 3
COPY_SPREAD = 1.25  # queued work up to this many times a copy's known length is all the copy


class DeviceCosts:
    """Works out what each span cost, from when the device passed its marks."""

    def __init__(self) -> None:
        self.lag_us = 0
        self._exact = False  # lag_us was measured
        self._skew_us = 0  # booked too much, by estimates that a later measurement corrected
        self._overlap_us = 0  # what the agent's waits took from the queue, and would have hidden
        self._measured: dict[tuple[int, int], deque[tuple[int, int]]] = {}
        self._usual: dict[tuple[int, int], tuple[int, int]] = {}
        self._copies: dict[tuple[int, int], deque[CopyTime]] = {}  # by the marks around them
        self._word = 0  # of the latest mark

    def learn_copy(self, copy: CopyTime) -> None:
        if len(self._copies) > MAX_POSITIONS:
            self._copies.clear()
        place = _place(copy.after, copy.until)
        self._copies.setdefault(place, deque(maxlen=LOOKS_AT_COPIES)).append(copy)

    def _copy_in(self, segment: Segment) -> tuple[int, int]:
        """Its line and length: the shortest of late, since a busy host only lengthens one."""
        seen = self._copies.get(_place(self._word, segment.word)) if self._copies else None
        copy = min(seen, key=lambda copy: copy.device_us) if seen else None
        return (copy.site, copy.device_us) if copy and copy.device_us > LATENCY_US else (0, 0)

    def forget(self) -> None:
        self.lag_us = self._overlap_us = 0
        self._exact = False

    def settle(self, segment: Segment, spans: list[Span], passed_us: int | None) -> int:
        """Sets the costs of a piece's spans, may add some, and returns their basis."""
        seen_us = None  # the lag at its end
        if segment.waited_us is not None:
            seen_us = max(0, segment.waited_us - LATENCY_US)
        elif passed_us is not None:
            seen_us = max(0, passed_us - segment.end_us)
        launches = self._launches(segment, is_timed=seen_us is not None)
        measured_us = seen_us if self._exact else None

        basis = MEASURED
        if launches and not segment.within.is_gap and spans[0].phase in phases.MODEL:
            basis = self._model(segment, spans[0], measured_us)
            self._split_copy(segment, spans)
        else:
            self._host(spans, exact=self._exact and (seen_us is not None or not launches))
            self._queued(segment, spans, measured_us, launches)

        self._word = segment.word
        if seen_us is not None:
            self._skew_us += self.lag_us - seen_us
            self.lag_us = seen_us
        self._exact = seen_us is not None or (self._exact and not launches)
        if segment.waited_us is not None:
            spans.append(Span(phases.PROBE, segment.waited_us, segment.waited_us - self.lag_us))
            self._overlap_us += self.lag_us
            self.lag_us = 0
        return basis

    def _launches(self, segment: Segment, is_timed: bool) -> bool:
        within = segment.within
        if segment.word & marks.CODE == marks.DROPPED:  # never timed: its work shows in the next
            return False
        if within.phase == phases.DATA and not within.is_gap:  # timed only if it may
            return is_timed or segment.position in self._usual
        return within.is_gap or within.phase not in phases.LAUNCH_NOTHING

    def _model(self, segment: Segment, span: Span, measured_us: int | None) -> int:
        before_us, host_us = self.lag_us, span.host_us
        if measured_us is not None:
            self.lag_us = max(measured_us, before_us - host_us)
            work_us = host_us + self.lag_us - before_us
            self._learn(segment, work_us, min(work_us, self.lag_us))
            basis = MEASURED if segment.waited_us is None else ESTIMATED
        elif usual := self._usual.get(segment.position):
            work_us, tail_us = usual
            if tail_us <= LATENCY_US:  # the device kept up, so this is only an upper bound
                work_us = min(work_us, host_us)
            self.lag_us = max(0, before_us + work_us - host_us)
            self._overlap_us, basis = 0, ESTIMATED
        else:
            self.lag_us, basis = max(0, before_us - host_us), HOST_ONLY
        cost_us = host_us + self.lag_us - before_us
        share_us = cost_us // 4
        paid_us = max(-share_us, min(self._skew_us, share_us))
        self._skew_us -= paid_us
        span.cost_us = cost_us - paid_us
        span.busy_us = min(span.cost_us, self.lag_us)
        return basis

    def _split_copy(self, segment: Segment, spans: list[Span]) -> None:
        """Wrappers such as DDP copy the batch inside forward."""
        span, (site, copy_us) = spans[0], self._copy_in(segment)
        if copy_us := min(copy_us, span.cost_us):
            span.cost_us -= copy_us
            busy_us = max(0, span.busy_us - span.cost_us)
            span.busy_us -= busy_us
            spans.append(Span(phases.TRANSFER, 0, copy_us, site, QUEUED, busy_us))

    def _host(self, spans: list[Span], exact: bool) -> None:
        """Host time costs only what the queue does not hide."""
        lost_us = 0
        for span in spans:
            hidden_us = min(self.lag_us, span.host_us)
            self.lag_us -= hidden_us
            span.cost_us -= hidden_us
            if span.call in (COPY, READBACK):
                self._overlap_us = 0  # the script would have waited here anyway
                if not exact:
                    self._skew_us += self.lag_us
                    self.lag_us = 0
            elif self._overlap_us and span.phase not in phases.NOT_STEP_TIME:
                ours_us = min(self._overlap_us, span.cost_us)
                self._overlap_us -= ours_us
                span.cost_us -= ours_us
                lost_us += ours_us
            elif span.phase in phases.NOT_STEP_TIME:
                self._overlap_us = max(0, self._overlap_us - span.cost_us)
        if lost_us:
            spans.append(Span(phases.PROBE, 0, lost_us))

    def _queued(
        self, segment: Segment, spans: list[Span], measured_us: int | None, launches: bool
    ) -> None:
        """Work that is still queued when a gap ends is not a blocking copy's, which leaves none."""
        if measured_us is not None:
            work_us = max(0, measured_us - self.lag_us)
            if launches:
                self._learn(segment, work_us, work_us)
        else:
            work_us = self._usual.get(segment.position, (0, 0))[0] if launches else 0
        if not work_us:
            return
        self.lag_us += work_us
        last = next(span for span in reversed(spans) if span.phase != phases.PROBE)
        site, copy_us = self._copy_in(segment)
        if copy_us and segment.within.phase == phases.OTHER and last.phase not in phases.MODEL:
            copy_us = work_us if work_us <= COPY_SPREAD * copy_us else copy_us
            spans.append(Span(phases.TRANSFER, 0, copy_us, site, QUEUED, copy_us))
            if rest_us := work_us - copy_us:
                site = last.ref if last.phase == phases.OTHER and last.call != READBACK else 0
                spans.append(Span(phases.OTHER, 0, rest_us, site, QUEUED, rest_us))
        elif work_us <= LATENCY_US and last.phase not in phases.MODEL:
            last.cost_us += work_us
        elif last.phase in phases.MODEL or last.call == QUEUED or not segment.within.is_gap:
            last.cost_us += work_us
            last.busy_us = work_us
        else:
            site = 0 if last.call in (COPY, READBACK) or last.phase in phases.LOADER else last.ref
            spans.append(Span(segment.within.phase, 0, work_us, site, QUEUED, work_us))

    def _learn(self, segment: Segment, work_us: int, tail_us: int) -> None:
        if len(self._measured) > MAX_POSITIONS:
            self._measured.clear()
            self._usual.clear()
        latest = self._measured.setdefault(segment.position, deque(maxlen=REMEMBERED))
        latest.append((work_us, tail_us))
        self._usual[segment.position] = sorted(latest)[(len(latest) - 1) // 2]


def _place(after: int, until: int) -> tuple[int, int]:
    """The same between these two marks in every step, whatever the pass and the batch's size."""
    first, second = (
        word if word & marks.CODE in (*marks.MODEL_CODES, marks.END) else word & marks.CODE
        for word in (after, until)
    )
    return first, second
