"""Reads an agent's notes, and turns its own ids and clock into the run's."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from steptop.timeline.catalog import Catalog
from steptop.timeline.drafts import Pass
from steptop.timeline.pieces import Cutter
from steptop.timeline.steps import Stepper
from steptop.timeline.workers import Crew
from steptop.wire import entries as e
from steptop.wire import marks, messages

KEPT_PASSES = 256
MAX_MODELS = 4096
MAX_COLLECTIONS = 4096


class Notes:
    """Owns the rank's cutter and stepper, since it tells them of the passes and names."""

    def __init__(
        self,
        info: e.RankInfo,
        began_us: int,
        origin_ns: int,
        crew: Crew,
        catalog: Catalog,
        emit: Callable[[e.Entry], None],
    ) -> None:
        self.info = info
        self.libraries: list[str] = []
        self.goodbye: messages.Goodbye | None = None
        self.cutter = Cutter(origin_ns, began_us, self.site)
        self.stepper = Stepper(info.rank, began_us, emit, self._own_pass)
        self.own_passes: dict[int, Pass] = {}  # without a DataLoader, by the word that repeats
        # They are booked to the loop of the latest step, so they wait for the steps before them.
        self.collections: deque[tuple[int, e.Collections]] = deque(maxlen=MAX_COLLECTIONS)
        self._origin_us = origin_ns // 1000
        self._crew, self._catalog, self._emit = crew, catalog, emit
        self._sites: dict[int, int] = {}
        self._models: dict[int, int] = {}  # word: site
        self._last_read: Pass | None = None

    def site(self, own: int) -> int:
        return self._sites.get(own, 0)

    def read(self, note: messages.Note, at_us: int) -> None:
        rank, passes = self.info.rank, self.cutter.passes
        match note:
            case messages.Identity():
                self.libraries = note.libraries
                self.info = replace(note.info, rank=rank, restarts=self.info.restarts)
                self._emit(self.info)
            case e.Site():
                self._sites[note.id] = self._catalog.site(note)
            case messages.Pass():
                self._begin_pass(note)
            case messages.Worker() if note.pass_id in passes:
                self._crew.add(note, passes[note.pass_id], at_us)
            case messages.Model() if len(self._models) < MAX_MODELS:
                self._models.setdefault(note.word, self.site(note.site))
            case messages.Name():
                self.cutter.names[note.id] = note.name
            case messages.Goodbye():
                self.goodbye = note
            case e.Notice():
                self._emit(note)
            case e.WorkersJoined() | e.BatchSize() | e.WorkerDied() | e.Fetched():
                if note.pass_id in passes:
                    self._pass_on(replace(note, pass_id=passes[note.pass_id]))
            case e.Collections():
                self.collections.append(
                    (at_us, replace(note, rank=rank, site=self.site(note.site)))
                )
            case e.Observed():
                self._pass_on(replace(note, site=self.site(note.site)))
            case e.Compiled():
                definition, caller = self.site(note.definition), self.site(note.caller)
                self._pass_on(replace(note, definition=definition, caller=caller))
            case e.Stack():
                self._pass_on(replace(note, sites=[self.site(site) for site in note.sites]))
            case e.Logged() | e.DeviceMemory():
                self._pass_on(note)

    def find_explicit_loops(self, stamps: list[int]) -> None:
        """Looks ahead for ``steptop.step()``, and so for the loops whose steps the script ends."""
        for word in stamps[1::2] if marks.STEP in self._models else ():
            code = word & marks.CODE
            if code == marks.FETCH:
                self._last_read = self.stepper.passes.get(word >> marks.BITS)
            elif code in (marks.EXHAUSTED, marks.DROPPED):
                self._last_read = None
            elif code == marks.STEP and self._last_read:
                self._last_read.loop.explicit = True
            elif code == marks.STEP:
                self.stepper.explicit = True

    def forget_old_passes(self) -> None:
        """One whose workers persist is spared: its teardown is still to come."""
        known = self.stepper.passes
        if len(known) > KEPT_PASSES:
            served = {worker.status.pass_id for worker in self._crew.workers}
            over = [key for key, one in known.items() if one.ended and one.id not in served]
            for key in over[: -KEPT_PASSES // 2]:
                self.cutter.starting.discard(known.pop(key).id)
                del self.cutter.passes[key]

    def _pass_on(self, entry: messages.RankEntry) -> None:
        entry.rank = self.info.rank
        if isinstance(entry, e.WorkerDied | e.Compiled | e.Stack | e.Logged):
            entry.at_us -= self._origin_us
        if isinstance(entry, e.WorkerDied):
            entry.index = self._crew.last_index(entry.pid)
        elif isinstance(entry, e.WorkersJoined):
            self._crew.joined(entry.pass_id)
        elif isinstance(entry, e.Fetched):
            for fetch in entry.listed:
                fetch.start_us -= self._origin_us
        self._emit(entry)

    def _begin_pass(self, note: messages.Pass) -> None:
        rank, known = self.info.rank, self.stepper.passes
        loop = self._catalog.loop(rank, self.site(note.site), note.dataset, note.loop)
        before = next((one for one in reversed(known.values()) if one.loop is loop), None)
        length = note.length or (before.batches if before and before.exhausted else None)
        one = Pass(self._catalog.new_pass(), loop, note.loader.batch_size, length, note.by_hand)
        known[note.id], self.cutter.passes[note.id] = one, one.id
        if note.loader.num_workers:
            self.cutter.starting.add(one.id)
        if note.workers_of:
            self._crew.reassign(note.workers_of, one.id)
        at_us = note.at_ns // 1000 - self._origin_us
        self._emit(e.PassBegan(rank, one.id, loop.id, at_us, note.loader, length, note.reused))

    def _own_pass(self, word: int) -> Pass:
        if word not in self.own_passes:
            learning = marks.LEARNING << marks.BITS if word & marks.CODE == marks.FORWARD else 0
            site, variant = self._models.get(word, 0), word & (marks.CODE | learning)
            loop = self._catalog.loop(self.info.rank, site, None, variant)
            same = next((one for one in self.own_passes.values() if one.loop is loop), None)
            if same and len(self.own_passes) >= MAX_MODELS:
                return same
            self.own_passes[word] = one = same or Pass(self._catalog.new_pass(), loop)
            if same is None:
                at_us = self.stepper.releases.start_us
                self._emit(e.PassBegan(self.info.rank, one.id, loop.id, at_us))
        return self.own_passes[word]
