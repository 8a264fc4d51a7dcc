"""One process that trains: its messages in, its rank's entries out."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from steptop.timeline.catalog import Catalog
from steptop.timeline.costs import Costs
from steptop.timeline.drafts import Draft, Pass
from steptop.timeline.gaps import Gaps
from steptop.timeline.pieces import Cutter, Piece
from steptop.timeline.stacks import ASK_AFTER_US, StackReader, is_safe_to_signal
from steptop.timeline.steps import Stepper
from steptop.timeline.workers import Crew
from steptop.wire import counters, marks, messages, phases
from steptop.wire import entries as e

# A script that calls steptop.step() shows that only at the end of its first step.
FIRST_STEP_US = 1_000_000
SILENT_US = 1_000_000
MAX_PENDING = 100_000  # pieces that wait for the device
KEPT_PASSES = 256
MAX_MODELS = 4096


class Rank:
    def __init__(
        self,
        info: e.RankInfo,
        began_us: int,
        origin_ns: int,
        folder: Path,
        catalog: Catalog,
        emit: Callable[[e.Entry], None],
    ) -> None:
        self.info = info
        self.heard_us = began_us
        self.goodbye: messages.Goodbye | None = None
        self._origin_ns, self._origin_us = origin_ns, origin_ns // 1000
        self._catalog, self._emit = catalog, emit
        self._sites: dict[int, int] = {}
        self._models: dict[int, int] = {}
        self._own_passes: dict[int, Pass] = {}
        self._libraries: list[str] = []
        self._cutter = Cutter(origin_ns, began_us, self._site)
        self._gaps, self._costs = Gaps(), Costs()
        self._stepper = Stepper(info.rank, began_us, emit, self._own_pass)
        self._crew = Crew(info.rank, folder, self._origin_us, emit)
        self._stack = StackReader(folder, info.pid)
        self._readings: dict[int, int] = {}
        self._suspensions: list[tuple[int, int]] = []
        self._latest = messages.Message(info.pid, 0)
        self._sample = (0, 0, e.PLAIN)
        self._first_heard_us: int | None = None
        self._pulsed_us = -1
        self._says_steps = False
        self._last_read: Pass | None = None

    def receive(self, message: messages.Message) -> None:
        self._latest, self.heard_us = message, self._us(message.at_ns)
        if self._first_heard_us is None:
            self._first_heard_us = self.heard_us
        for note in message.notes:
            self._note(note)
        if message.lost:
            self._cutter.lose()
            self._emit(e.Notice("the collector fell behind: some steps are missing, as `unknown`"))
        samples = [(self._us(at), self._site(site), call) for at, site, call in message.samples]
        self._gaps.samples.extend(samples)
        self._sample = samples[-1] if samples else self._sample
        self._readings.update(message.readings)
        if self._says_steps:
            self._find_explicit_loops(message.marks)
        self._cutter.feed(message.marks)
        if message.flushed:
            self._advance(everything=True)

    def suspended(self, from_us: int, to_us: int) -> None:
        self._suspensions.append((from_us, to_us))

    def collect(self, now_us: int, all_stacks: bool) -> None:
        if self.heard_us - (self._first_heard_us or 0) >= FIRST_STEP_US:
            self._advance(everything=False)
            self._stepper.age(self.heard_us)
        self._crew.collect(now_us)
        pulse = self._pulse()
        if self.heard_us != self._pulsed_us:
            self._pulsed_us = self.heard_us
            self._emit(pulse)
        self._follow_stacks(now_us, pulse, all_stacks)

    def finish(self, now_us: int) -> int:
        """Returns the moment at which the rank's time ends."""
        if self.goodbye is None:  # killed: it was last known to be in its open phase
            self._cutter.feed([self._origin_ns + 1000 * self.heard_us, marks.FLUSH])
        self._advance(everything=True)
        self._stepper.close()
        self._crew.collect(now_us, last=True)
        self._stack.remove()
        for one in self._own_passes.values():
            self._emit(e.PassEnded(self.info.rank, one.id, self._cutter.at_us))
        self._emit(self._pulse())
        error = self.goodbye.error if self.goodbye else None
        self._emit(e.RankEnded(self.info.rank, self._cutter.at_us, bool(self.goodbye), error))
        return self._cutter.at_us

    def _advance(self, everything: bool) -> None:
        pieces, gaps, stepper = self._cutter.pieces, self._gaps, self._stepper
        gaps.on_device = self.info.device != "cpu"
        unread_ns = self._latest.unread_ns
        while pieces:
            unread = unread_ns is not None and pieces[0].mark_ns >= unread_ns
            if unread and not everything and len(pieces) < MAX_PENDING:
                return
            piece, basis = pieces.popleft(), e.MEASURED
            if self._suspensions:
                piece = self._without_suspension(piece)
            if piece.word & marks.CODE >= marks.HANDED:
                spans = []
            else:
                if piece.within.is_gap:
                    gaps.prefetched = stepper.foreign[-1].id if stepper.foreign else 0
                    spans = gaps.split(piece, self._costs.lag_us)
                else:
                    spans = [gaps.probed(piece)]
                if gaps.on_device or piece.waited_us is not None:
                    basis = self._settle(piece, spans, unread)
                    spans = [span for span in spans if span.host_us or span.cost_us]
            stepper.add(spans, basis, piece.word, piece.end_us)
        if len(self._readings) > MAX_PENDING:
            self._readings.clear()

    def _settle(self, piece: Piece, spans: list[e.Span], unread: bool) -> int:
        passed_ns = self._readings.pop(piece.mark_ns, None)
        untimed = self.info.timing == "untimed" and passed_ns is None and piece.waited_us is None
        if unread or untimed or piece.within.phase == phases.UNKNOWN:
            self._costs.forget()
            spans.append(e.Span(phases.PROBE, piece.waited_us or 0, piece.waited_us or 0))
            return e.HOST_ONLY
        basis = self._costs.settle(piece, spans, None if passed_ns is None else self._us(passed_ns))
        self._gaps.show_readback(piece, spans)
        return basis

    def _without_suspension(self, piece: Piece) -> Piece:
        from_us, to_us = self._suspensions[0]
        if piece.end_us < (from_us + 3 * to_us) // 4:  # it ran on a little after its last message
            return piece
        del self._suspensions[0]
        idle_us = max(0, min(to_us, piece.end_us) - max(from_us, piece.start_us))
        self._stepper.draft.spans.append(e.Span(phases.IDLE, idle_us, idle_us))
        return piece._replace(start_us=piece.start_us + idle_us)

    def _note(self, note: messages.Note) -> None:
        rank, passes = self.info.rank, self._cutter.passes
        match note:
            case messages.Identity():
                self._libraries = note.libraries
                self.info = replace(note.info, rank=rank, restarts=self.info.restarts)
                self._emit(self.info)
            case e.Site():
                self._sites[note.id] = self._catalog.site(note)
            case messages.Pass():
                self._begin_pass(note)
            case messages.Worker() if note.pass_id in passes:
                self._crew.add(note, passes[note.pass_id], self.heard_us)
            case messages.Model() if len(self._models) < MAX_MODELS:
                self._models.setdefault(note.word, self._site(note.site))
                self._says_steps |= note.word == marks.STEP
            case messages.Name():
                self._cutter.names[note.id] = note.name
            case messages.Goodbye():
                self.goodbye = note
            case e.Notice():
                self._emit(note)
            case e.WorkersJoined() | e.BatchSize() | e.WorkerDied() | e.Fetched():
                if note.pass_id in passes:
                    self._pass_on(replace(note, pass_id=passes[note.pass_id]))
            case e.Collections() | e.Observed():
                self._pass_on(replace(note, site=self._site(note.site)))
            case e.Compiled():
                sites = {
                    "definition": self._site(note.definition),
                    "caller": self._site(note.caller),
                }
                self._pass_on(replace(note, **sites))
            case e.Stack():
                self._pass_on(replace(note, sites=[self._site(site) for site in note.sites]))
            case e.Logged() | e.DeviceMemory():
                self._pass_on(note)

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
        rank, known, ids = self.info.rank, self._stepper.passes, self._cutter.passes
        loop = self._catalog.loop(rank, self._site(note.site), note.dataset, note.loop)
        before = next((one for one in reversed(known.values()) if one.loop is loop), None)
        length = note.length or (before.batches if before and before.exhausted else None)
        one = Pass(self._catalog.new_pass(), loop, note.loader.batch_size, length, note.by_hand)
        known[note.id], ids[note.id] = one, one.id
        if note.loader.num_workers:
            self._cutter.starting.add(one.id)
        if note.workers_of:
            self._crew.reassign(note.workers_of, one.id)
        if len(known) > KEPT_PASSES and not self._cutter.pieces:
            for old in [key for key, other in known.items() if other.ended][: -KEPT_PASSES // 2]:
                self._cutter.starting.discard(known.pop(old).id)
                del ids[old]
        at_us = self._us(note.at_ns)
        self._emit(e.PassBegan(rank, one.id, loop.id, at_us, note.loader, length, note.reused))

    def _own_pass(self, word: int) -> Pass:
        if word not in self._own_passes:
            learning = marks.LEARNING << marks.BITS if word & marks.CODE == marks.FORWARD else 0
            site = self._models.get(word & ~learning, 0)
            variant = word & (marks.CODE | learning)
            loop = self._catalog.loop(self.info.rank, site, None, variant)
            same = next((one for one in self._own_passes.values() if one.loop is loop), None)
            if same and len(self._own_passes) >= MAX_MODELS:
                return same
            self._own_passes[word] = one = same or Pass(self._catalog.new_pass(), loop)
            if same is None:
                at_us = self._stepper.releases.start_us
                self._emit(e.PassBegan(self.info.rank, one.id, loop.id, at_us))
        return self._own_passes[word]

    def _find_explicit_loops(self, stamps: list[int]) -> None:
        for word in stamps[1::2]:
            code = word & marks.CODE
            if code == marks.FETCH:
                self._last_read = self._stepper.passes.get(word >> marks.BITS)
            elif code in (marks.EXHAUSTED, marks.DROPPED):
                self._last_read = None
            elif code == marks.STEP and self._last_read:
                self._last_read.loop.explicit = True
            elif code == marks.STEP:
                self._stepper.explicit = True

    def _pulse(self) -> e.Pulse:
        cutter, queue = self._cutter, self._latest.queue
        present, (sampled_us, site, call) = cutter.present, self._sample
        releases = self._stepper.releases
        begun, learnt = _steps_in_hand(self._stepper.draft, cutter)
        pulse = e.Pulse(self.info.rank, self.heard_us, present.phase, cutter.moved_us, site)
        pulse.steps = releases.steps + len(releases.held) + begun
        pulse.train_steps = releases.train_steps + learnt
        pulse.debugger = call == messages.PAUSED and sampled_us >= cutter.moved_us
        if present.phase == phases.OTHER and releases.in_setup and not pulse.steps:
            pulse.phase = phases.SETUP
        if present.phase in phases.LOADER and not present.is_gap:
            pulse.pass_id = present.ref
        if queue and (read := cutter.passes.get(queue.pass_id)):
            pulse.capacity = queue.capacity
            pulse.ready = self._crew.ready(queue, read, self.heard_us)
            if present.code == marks.FETCH and present.ref == read:
                pulse.awaited = queue.awaited
        return pulse

    def _follow_stacks(self, now_us: int, pulse: e.Pulse, all_stacks: bool) -> None:
        """The agent sends its own stack, unless the GIL is held."""
        rank = self.info.rank
        if sites := self._stack.answer(self._catalog, self._libraries):
            self._emit(e.Stack(rank, now_us, sites))
        silent = now_us - self.heard_us > (SILENT_US if all_stacks else ASK_AFTER_US)
        if silent and self._latest.dumps_stack and is_safe_to_signal(self.info.pid):
            self._stack.ask(now_us, all_stacks)
        stalled = now_us - pulse.since_us > ASK_AFTER_US
        for worker in self._crew.workers:
            status = worker.status
            if sites := worker.stack.answer(self._catalog, self._libraries):
                self._emit(e.Stack(rank, now_us, sites, status.worker, status.pass_id))
            awaited = status.pass_id == pulse.pass_id and pulse.awaited in (None, status.worker)
            can_answer = worker.header[counters.DUMPS] and status.activity != "exited"
            if can_answer and (all_stacks or (stalled and awaited)):
                worker.stack.ask(now_us, all_stacks)

    def _site(self, own: int) -> int:
        return self._sites.get(own, 0)

    def _us(self, at_ns: int) -> int:
        return (at_ns - self._origin_ns) // 1000


def _steps_in_hand(draft: Draft, cutter: Cutter) -> tuple[int, int]:
    """Steps begun whose costs are not yet known, and those of them that reached backward."""
    begun, learnt = (
        int(draft.has_model and bool(draft.passes or draft.own)),
        int(draft.backwards > 0),
    )
    fresh, counted = not draft.has_model, draft.backwards > 0
    for piece in cutter.pieces:
        code = piece.word & marks.CODE
        if code == marks.FETCHED or (draft.own and piece.word == draft.root):
            fresh, counted = True, False
        if code in marks.MODEL_CODES and fresh:
            begun, fresh = begun + 1, False
        if code == marks.BACKWARD and not counted:
            learnt, counted = learnt + 1, True
    return begun, learnt
