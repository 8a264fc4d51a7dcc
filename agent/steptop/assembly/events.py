"""Reads an agent's notes, and turns its own ids and clock into the run's."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from steptop.assembly.collectives import CollectiveWaits
from steptop.assembly.course import CourseFollower
from steptop.assembly.device_cost import DeviceCosts
from steptop.assembly.ids import IdRegistry
from steptop.assembly.inside import InsideBooker
from steptop.assembly.segments import Segmenter
from steptop.assembly.step_detector import StepDetector
from steptop.assembly.workers import WorkerFollower
from steptop.protocol import entries as e
from steptop.protocol import marks, messages

KEPT_PASSES = 256
MAX_COLLECTIONS = 4096


class EventTranslator:
    """Passes each note on: to the rank's segmenter or step detector, or into the run."""

    def __init__(
        self,
        info: e.RankInfo,
        began_us: int,
        origin_ns: int,
        steps: StepDetector,
        workers: WorkerFollower,
        ids: IdRegistry,
        emit: Callable[[e.Entry], None],
    ) -> None:
        self.info = info
        self.goodbye: messages.Goodbye | None = None
        self.costs = DeviceCosts()
        self.segmenter = Segmenter(origin_ns, began_us, self.site)
        # They are booked to the loop of the latest step, so they wait for the steps before them.
        self.collections: deque[tuple[int, e.GcPauses]] = deque(maxlen=MAX_COLLECTIONS)
        self.inside = InsideBooker(info.rank, self.site, emit)
        self.waits = CollectiveWaits()
        self._origin_ns, self._origin_us = origin_ns, origin_ns // 1000
        self._steps, self._workers, self._ids, self._emit = steps, workers, ids, emit
        self.course = CourseFollower(info.rank, origin_ns, emit)
        self._sites: dict[int, int] = {}

    def site(self, own: int) -> int:
        return self._sites.get(own, 0)

    def read(self, note: messages.Note, at_us: int) -> None:
        rank, passes = self.info.rank, self.segmenter.passes
        match note:
            case messages.Identity():
                self.info = replace(note.info, rank=rank, restarts=self.info.restarts)
                self._emit(self.info)
            case e.Site():
                self._sites[note.id] = self._ids.site(replace(note, caller=self.site(note.caller)))
            case messages.InnerSample() | messages.Dated():
                self.inside.note((note.at_ns - self._origin_ns) // 1000, note)
            case messages.PassNote():
                self._begin_pass(note)
            case messages.WorkerNote() if note.pass_id in passes:
                self._workers.add(note, passes[note.pass_id], at_us)
            case messages.CallNote():
                self._steps.locate(note.word, self.site(note.site))
                if note.word == marks.BACKWARD:
                    self.course.backward_site = self.site(note.site)
            case messages.ValuesNote():
                self.course.add_values(note)
            case messages.IndicesNote() if note.pass_id in passes:
                self.course.add_indices(replace(note, pass_id=passes[note.pass_id]))
            case messages.SingleSamples() if note.pass_id in passes:
                self._steps.passes[note.pass_id].loop.single_samples = True
            case e.Count() | e.Saved():
                self.course.add_note(replace(note, rank=rank, at_us=note.at_us - self._origin_us))
            case e.Overhead():
                self._emit(replace(note, rank=rank))
            case messages.Name():
                self.segmenter.names[note.id] = note.name
            case messages.CopyTime():
                self.costs.learn_copy(replace(note, site=self.site(note.site)))
            case messages.Goodbye():
                self.goodbye = note
            case e.Notice():
                self._emit(note)
            case e.WorkersJoined() | e.BatchSize() | e.WorkerDied() | e.Fetched():
                if note.pass_id in passes:
                    if isinstance(note, e.BatchSize):
                        self._steps.learn_length(note.pass_id, note.length)
                    self._pass_on(replace(note, pass_id=passes[note.pass_id]))
            case e.BatchContents() | e.SampleDigests() if note.pass_id in passes:
                self._pass_on(replace(note, pass_id=passes[note.pass_id]))
            case e.DataTimes() if note.pass_id in passes:
                for time in note.times:
                    time.site, time.inner = self.site(time.site), self.site(time.inner)
                self._pass_on(replace(note, pass_id=passes[note.pass_id]))
            case e.GcPauses():
                ended_us = None if note.at_us is None else note.at_us - self._origin_us
                paused = replace(note, rank=rank, site=self.site(note.site), at_us=ended_us)
                self.collections.append((ended_us or at_us, paused))
            case e.Condition():
                self._pass_on(replace(note, site=self.site(note.site)))
            case e.OutOfMemory() | e.Holder():
                at_us = note.at_us - self._origin_us
                self._pass_on(replace(note, at_us=at_us, site=self.site(note.site)))
            case e.Compilation():
                definition, caller = self.site(note.definition), self.site(note.caller)
                self._pass_on(replace(note, definition=definition, caller=caller))
            case e.DriverReading():
                self._pass_on(note)
            case e.Collectives():
                made = [replace(each, site=self.site(each.site)) for each in note.made]
                self._pass_on(replace(note, made=made))
            case e.Parallelism():
                self._pass_on(note)
            case e.Awaiting():
                self.waits.changed_us = self.waits.changed_us if note.name else at_us
                self._pass_on(replace(note, at_us=at_us, site=self.site(note.site)))
            case messages.Launches():
                self.waits.launches = [
                    (at_ns // 1000 - self._origin_us, self.site(site)) for at_ns, site in note.made
                ]
            case e.Stack():
                self._pass_on(replace(note, sites=[self.site(site) for site in note.sites]))
            case e.Logged() | e.DeviceMemory() | e.CommandReply():
                self._pass_on(note)

    def forget_old_passes(self) -> None:
        """One whose workers persist is spared: its teardown is still to come."""
        known = self._steps.passes
        if len(known) > KEPT_PASSES:
            serves = self._workers.serves
            over = [key for key, old in known.items() if old.ended and not serves(old.id)]
            for key in over[: -KEPT_PASSES // 2]:
                self._steps.forget(key)
                self.segmenter.starting.discard(self.segmenter.passes.pop(key))

    def _pass_on(self, entry: messages.RankEntry) -> None:
        entry.rank = self.info.rank
        if isinstance(entry, e.WorkerDied | e.Compilation | e.Stack | e.Logged):
            entry.at_us -= self._origin_us
        if isinstance(entry, e.Logged):
            self.course.add_logged(entry)
        elif isinstance(entry, e.WorkerDied):
            entry.index = self._workers.last_index(entry.pid)
        elif isinstance(entry, e.WorkersJoined):
            self._workers.joined(entry.pass_id)
        elif isinstance(entry, e.Fetched):
            for fetch in entry.listed:
                fetch.start_us -= self._origin_us
        self._emit(entry)

    def _begin_pass(self, note: messages.PassNote) -> None:
        rank, at_us = self.info.rank, note.at_ns // 1000 - self._origin_us
        loop = self._ids.loop(rank, self.site(note.site), note.dataset, note.loop)
        loop = loop.latest or loop
        known = reversed(self._steps.passes.values())
        before = next((old for old in known if old.loop in (loop, loop.twin)), None)
        length = note.length or (before.batches if before and before.exhausted else None)
        began = e.PassBegan(rank, 0, 0, at_us, note.loader, length, note.reused)
        new = self._ids.begin_pass(loop, began)
        self._steps.follow(note.id, new, note.by_hand)
        self.segmenter.passes[note.id] = new.id
        if note.loader.num_workers:
            self.segmenter.starting.add(new.id)
        if note.workers_of:
            self._workers.reassign(note.workers_of, new.id)
