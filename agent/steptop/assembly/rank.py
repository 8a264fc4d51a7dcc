"""One process that trains: its messages in, its rank's entries out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from steptop.assembly.batch_use import BatchUse
from steptop.assembly.events import EventTranslator
from steptop.assembly.ids import IdRegistry
from steptop.assembly.line_attribution import LineAttribution
from steptop.assembly.profiled_steps import ProfiledSteps
from steptop.assembly.segments import Segment
from steptop.assembly.step_detector import StepDetector
from steptop.assembly.stretches import StretchWriter
from steptop.assembly.tally import Tally
from steptop.assembly.workers import WorkerFollower
from steptop.protocol import entries as e
from steptop.protocol import marks, messages, phases

# A script that calls steptop.step() shows that only at the end of its first step.
FIRST_STEP_US = 1_000_000
MAX_PENDING = 100_000  # pieces that wait for the device


class RankAssembler:
    """The pipeline of one rank. Feed it messages, call ``collect`` at will, then ``finish``."""

    def __init__(
        self,
        info: e.RankInfo,
        began_us: int,
        origin_ns: int,
        ids: IdRegistry,
        emit: Callable[[e.Entry], None],
        workers: WorkerFollower | None = None,
    ) -> None:
        self.heard_us = began_us
        self._origin_ns, self._emit = origin_ns, emit
        self._workers = workers or WorkerFollower()
        self._writer = StretchWriter(info.rank, began_us, emit)
        self._tally = Tally(info.rank, ids, self._writer.cut)
        self._steps = StepDetector(ids, self._tally)
        self._notes = EventTranslator(
            info, began_us, origin_ns, self._steps, self._workers, ids, emit
        )
        self._segmenter = self._notes.segmenter
        self._inside, self._waits = self._notes.inside, self._notes.waits
        self._writer.written = self._inside.written
        self._batch_use = BatchUse(info.rank, self._segmenter.passes)
        self._course = self._notes.course
        self._profiled = ProfiledSteps(emit)
        self._writer.write = self._write
        self._unseen: list[Segment] = []  # by the step detector
        self._uncosted: deque[Segment] = deque()
        self._gaps, self._costs = LineAttribution(self._inside.place), self._notes.costs
        self._readings: dict[int, int] = {}
        self._suspensions: list[tuple[int, int]] = []
        self._latest = messages.Message(info.pid, 0)
        self._sample = (0, 0, e.PLAIN)
        self._first_heard_us: int | None = None
        self._pulsed_us = -1
        self._resumed_us = 0

    @property
    def info(self) -> e.RankInfo:
        return self._notes.info

    def receive(self, message: messages.Message) -> None:
        self._latest, self.heard_us = message, self._us(message.at_ns)
        if self._first_heard_us is None:
            self._first_heard_us = self.heard_us
        for note in message.notes:
            if isinstance(note, e.Profiling):
                from_us, to_us = self._us(note.from_us * 1000), note.to_us
                self._profiled.note(
                    e.Profiling(self.info.rank, from_us, to_us and self._us(to_us * 1000))
                )
            else:
                self._notes.read(note, self.heard_us)
        if message.lost:
            self._segmenter.lose()
            self._emit(e.Notice("the collector fell behind: some steps are missing, as `unknown`"))
        site = self._notes.site
        samples = [(self._us(at), site(own), call) for at, own, call in message.samples]
        self._gaps.samples.extend(samples)
        self._sample = samples[-1] if samples else self._sample
        self._readings.update(message.readings)
        new = self._segmenter.feed(message.marks)
        self._unseen += new
        self._waits.see(samples)
        if self.info.world_size > 1:
            self._waits.keep(samples, new, self.info.device != "cpu")
        if message.flushed:
            self._advance(everything=True)
            self._course.advance(everything=True)
            self._inside.collect(everything=True)

    def suspended(self, from_us: int, to_us: int) -> None:
        self._suspensions.append((from_us, to_us))
        self.resumed(to_us)

    def resumed(self, at_us: int) -> None:
        """It or the collector was stopped until now, so a stall counts only from here."""
        self._resumed_us, self._pulsed_us = max(self._resumed_us, at_us), -1

    def collect(self) -> e.Heartbeat:
        """Emits what is settled by now, and returns the present state."""
        if self.heard_us - (self._first_heard_us or 0) >= FIRST_STEP_US:
            self._advance(everything=False)
            self._steps.age(self.heard_us)
            self._notes.forget_old_passes()
            self._course.advance()
            self._inside.collect()
        pulse = self._pulse()
        if self.heard_us != self._pulsed_us:
            self._pulsed_us = self.heard_us
            self._emit(pulse)
        return pulse

    def finish(self) -> int:
        """Returns the moment at which the rank's time ends."""
        goodbye = self._notes.goodbye
        if goodbye is None:  # killed: it was last known to be in its open phase
            self._unseen += self._segmenter.feed(
                [self._origin_ns + 1000 * self.heard_us, marks.FLUSH]
            )
        self._advance(everything=True)
        self._steps.flush()
        self._inside.collect(everything=True)
        self._course.advance(everything=True)
        self._profiled.finish()
        self._tally.finish(self._segmenter.at_us)
        self._emit(self._pulse())
        error = goodbye.error if goodbye else None
        self._emit(e.RankEnded(self.info.rank, self._segmenter.at_us, bool(goodbye), error))
        return self._segmenter.at_us

    def _write(self, stretch: e.Stretch, batch: int) -> None:
        self._profiled.see(stretch)
        self._course.add_stretch(stretch, batch)

    def _advance(self, everything: bool) -> None:
        """Steps are decided from the marks at once. Costs follow when the device has got there."""
        segments, gaps = self._uncosted, self._gaps
        self._steps.feed(self._unseen)
        for unused in self._batch_use.feed(self._unseen):
            self._emit(unused)
        segments += self._unseen
        self._unseen = []
        gaps.prefetched = self._steps.prefetched.id if self._steps.prefetched else 0
        gaps.on_device = self.info.device != "cpu"
        unread_ns, collections = self._latest.unread_ns, self._notes.collections
        while segments:
            unread = unread_ns is not None and segments[0].mark_ns >= unread_ns
            if unread and not everything and len(segments) < MAX_PENDING:
                return
            segment, basis = segments.popleft(), e.MEASURED
            idle: list[e.Span] = []
            if self._suspensions:
                segment, idle = self._without_suspension(segment)
            if segment.word & marks.CODE >= marks.HANDED:
                spans = []
            else:
                if segment.within.is_gap:
                    spans = gaps.split(segment, self._costs.lag_us)
                else:
                    spans = [gaps.probed(segment)]
                if gaps.on_device or segment.waited_us is not None:
                    basis = self._settle(segment, spans, unread)
                    spans = [span for span in spans if span.host_us or span.cost_us]
                if self.info.world_size > 1:
                    self._waits.cut_out(segment, spans)
            self._writer.add(idle + spans, basis)
            while collections and collections[0][0] <= segment.end_us:
                _, paused = collections.popleft()
                paused.fetching = bool(paused.at_us) and segment.within.phase == phases.DATA
                if segment.within.phase not in phases.NOT_STEP_TIME:  # or it is that phase's
                    self._emit(paused)
        while everything and collections:
            self._emit(collections.popleft()[1])
        if len(self._readings) > MAX_PENDING:
            self._readings.clear()

    def _settle(self, segment: Segment, spans: list[e.Span], unread: bool) -> int:
        passed_ns = self._readings.pop(segment.mark_ns, None)
        untimed = self.info.timing == "untimed" and passed_ns is None and segment.waited_us is None
        if unread or untimed or segment.within.phase == phases.UNKNOWN:
            self._costs.forget()
            spans.append(e.Span(phases.PROBE, segment.waited_us or 0, segment.waited_us or 0))
            return e.HOST_ONLY
        basis = self._costs.settle(
            segment, spans, None if passed_ns is None else self._us(passed_ns)
        )
        self._gaps.show_readback(segment, spans)
        return basis

    def _without_suspension(self, segment: Segment) -> tuple[Segment, list[e.Span]]:
        from_us, to_us = self._suspensions[0]
        if segment.end_us < (from_us + 3 * to_us) // 4:  # it ran on a little after its last message
            return segment, []
        del self._suspensions[0]
        idle_us = max(0, min(to_us, segment.end_us) - max(from_us, segment.start_us))
        rest = replace(segment, start_us=segment.start_us + idle_us)
        return rest, [e.Span(phases.IDLE, idle_us, idle_us)]

    def _pulse(self) -> e.Heartbeat:
        """What the rank is doing right now, which may be well ahead of its finished steps."""
        segmenter, queue = self._segmenter, self._latest.queue
        present, (sampled_us, site, call) = segmenter.present, self._sample
        pulse = e.Heartbeat(self.info.rank, self.heard_us, present.phase, segmenter.moved_us, site)
        pulse.steps, pulse.train_steps = self._steps.begun()
        pulse.debugger = call == messages.PAUSED and sampled_us >= segmenter.moved_us
        if present.phase == phases.OTHER and self._tally.in_setup and not pulse.steps:
            pulse.phase = phases.SETUP
        pulse.since_us = max(pulse.since_us, self._waits.changed_us, self._resumed_us)
        if present.phase == phases.COMMUNICATION and not present.is_gap:
            pulse.call = e.GRADIENTS
        elif sampled_us >= segmenter.moved_us:
            pulse.call = self._waits.call
        if pulse.call == e.COLLECTIVE and pulse.phase == phases.OTHER:
            pulse.phase = phases.COMMUNICATION
        if present.phase in phases.LOADER and not present.is_gap:
            pulse.pass_id = present.ref
        if queue and (read := segmenter.passes.get(queue.pass_id)):
            pulse.capacity = queue.capacity
            pulse.ready = self._workers.ready(queue, read, self.heard_us)
            if present.code == marks.FETCH and present.ref == read:
                pulse.awaited = queue.awaited
        return pulse

    def _us(self, at_ns: int) -> int:
        return (at_ns - self._origin_ns) // 1000
