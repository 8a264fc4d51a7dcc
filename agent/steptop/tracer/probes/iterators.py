"""What is kept of each living loader iterator. Holding the iterator would put off its teardown."""

from __future__ import annotations

import signal
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter, eq, itemgetter
from threading import Lock, get_ident
from time import perf_counter_ns
from typing import Any

from steptop.protocol import marks
from steptop.protocol.entries import IN_PROCESS, BatchSize, DataTimes, Fetch, Fetched, WorkerDied
from steptop.protocol.messages import Message, PassNote, Queue
from steptop.tracer.core import guarded, tracer
from steptop.tracer.data_profile import DataProfile
from steptop.tracer.probes import batches, contents, lengths
from steptop.tracer.probes.fetching import FetchTimer
from steptop.tracer.probes.workers import Plan
from steptop.tracer.sampler import Taken

# Timing a batch without workers is worth it when the step is 200 times as long as that takes.
TIMING_NS = 200 * 6_000
TIMING_SAMPLE_NS = 200 * 700
MAX_LISTED = 64
MAX_LOOPS = 1024
DIGESTED_LOOPS = 8
# A new worker must read source files before it can name a part, so only some passes' workers do.
SAMPLED_PASSES = 2
SAMPLE_WORKERS_EVERY_NS = 20_000_000_000


class LoopData:
    """What lasts over a loop's passes, so that a short one does not pay for all looks anew."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.looks = contents.BatchLooks()
        self.pass_id = self.passes = self.sampled_ns = 0
        self.batches_sent = self.passes_sent = 0


class IteratorState:
    """One pass, as the probe follows it.

    Between fetches it holds nothing of the iterator's, which often leads back to the iterator: by a
    collate function that is a method of the trainer, say. Neither would ever be freed.
    """

    def __init__(
        self, note: PassNote, iterator: Any, gone: Any, fetched_ns: int, loop: LoopData
    ) -> None:
        self.id = note.id
        self.first_id = note.workers_of or note.id
        self.word = marks.word(marks.FETCH, note.id)
        self.state: dict[str, Any] | None = None  # the iterator's, during a fetch from workers
        self._capacity = note.loader.num_workers * (note.loader.prefetch_factor or 0)
        self._left: tuple[int, int] | None = None  # batches consumed and outstanding
        self.reference = weakref.ref(iterator, gone)
        self.taken = batches.RecentBatches(note.id, note.loader.batch_size, note.loader.iterable)
        self.loop = loop
        self.look_at, self.looked_at = 1, 0  # by the count of its batches
        self.dead: set[int] = set()
        self.fetches: list[Fetch] = []
        self.fetched_ns = fetched_ns
        self._last_long = fetched_ns, 0  # the time and count of the latest fetch after a long step
        self._note = note
        self._timing = Lock()  # several threads may read one iterator
        self.timer = None if note.loader.num_workers else FetchTimer()
        self.worth_timing_ns = _worth_timing_ns(note)

    @guarded
    def attach_timer(self, iterator: Any, now_ns: int) -> Any:
        """After a long step. One pause among quick steps is no reason to time the next batch."""
        (since_ns, count), self._last_long = self._last_long, (now_ns, self.taken.count)
        if now_ns - since_ns < self.worth_timing_ns * (self.taken.count - count):
            return None
        fetcher: Any = getattr(iterator, "_dataset_fetcher", None)
        known = hasattr(fetcher, "collate_fn") and hasattr(fetcher, "auto_collation")
        if self.timer and known and self._timing.acquire(blocking=False):
            self.timer.attach(fetcher, getattr(fetcher.fetch, "__func__", fetcher.fetch))
            return fetcher
        return None

    @guarded
    def detach_timer(self, fetcher: Any, made: bool) -> None:
        if self.timer:
            timed = self.timer.detach(fetcher)
            self._timing.release()
            if made and len(self.fetches) < MAX_LISTED:
                self.fetches.append(timed)

    @guarded
    def look(self, iterator: Any, batch: object, size: int) -> None:
        """At a pass's first batch, and now and then at what a batch holds."""
        if self.taken.count == 1:
            # A sampler asks for the dataset's length only once it is read.
            length = self._note.length = lengths.of(iterator) or self._note.length
            tracer.notes.append(BatchSize(0, self.id, batches.size_in_bytes(batch), length))
        looks = self.loop.looks
        looks.batches += self.taken.count - self.looked_at
        if looks.batches >= looks.due:
            looks.take(batch, self.id, size, self.taken)
        self.looked_at = self.taken.count
        self.look_at = self.looked_at + looks.due - looks.batches

    @guarded
    def report_deaths(self, iterator: Any, spared: set[int] | tuple[()] = ()) -> None:
        """Asking for an exit code reaps the process, so only the loader's own thread may."""
        for number, worker in enumerate(getattr(iterator, "_workers", ())):
            code = worker.exitcode
            if code and worker.pid not in spared and worker.pid not in self.dead:
                self.dead.add(worker.pid)
                died = WorkerDied(0, perf_counter_ns() // 1000, self.id, number, worker.pid)
                died.signal, died.exit_code = (None, code) if code > 0 else (_name(-code), None)
                tracer.notes.append(died)

    def send_fetches(self) -> None:
        if self.timer and (digests := self.timer.digests):
            if not digests.wanted:
                self.worth_timing_ns = _worth_timing_ns(self._note)
            digests.send(self.id, IN_PROCESS)
        listed, self.fetches = self.fetches, []
        if listed:
            wall_us, cpu_us = sum(f.wall_us for f in listed), sum(f.cpu_us for f in listed)
            totals = (len(listed), wall_us, cpu_us, sum(f.collate_us for f in listed))
            gc_us = sum(f.gc_us for f in listed)
            tracer.notes.append(Fetched(0, self.id, IN_PROCESS, *totals, listed, gc_us))

    def let_go(self) -> None:
        state, self.state = self.state, None
        if state and "_task_info" in state:
            self._left = (state.get("_num_yielded", 0), len(state["_task_info"]))

    def queue(self) -> Queue | None:
        if (state := self.state) is None:
            return self._left and Queue(self.id, None, *self._left, self._capacity)
        with suppress(LookupError, TypeError, RuntimeError):  # it is being changed
            tasks = state["_task_info"]  # read in C, so that we never hold one of its batches
            owners = dict(zip(tasks, map(itemgetter(0), tasks.values()), strict=True))
            in_order = state.get("_in_order", True)
            awaited = owners.get(state["_rcvd_idx"] if in_order else min(owners, default=0))
            return Queue(self.id, awaited, state["_num_yielded"], len(owners), self._capacity)
        return None


class Iterators:
    def __init__(self) -> None:
        self.by_id: dict[int, IteratorState] = {}
        self.latest: IteratorState | None = None
        self._freed: deque[IteratorState | None] = deque()  # those not yet accounted for
        self._fetched_ns = 0  # by the pass before, which tells whether steps are long
        self._loops: dict[int, LoopData] = {}
        self.starting: LoopData | None = None  # its iterator is being made
        self._profile: DataProfile | None = None
        # The garbage collector clears weak references before it tears an iterator down.
        self.with_workers: dict[int, IteratorState] = {}

    def plan(self, note: PassNote) -> Plan:
        """For a pass that is about to start."""
        self.starting = loop = self._loop(note)
        loop.passes += 1
        rested = note.at_ns - loop.sampled_ns > SAMPLE_WORKERS_EVERY_NS
        if samples_stack := loop.passes <= SAMPLED_PASSES or rested:
            loop.sampled_ns = note.at_ns
        may_repeat = contents.may_repeat(note.loader.iterable, note.loader.num_workers)
        digests = may_repeat and loop.passes == 1 and len(self._loops) <= DIGESTED_LOOPS
        return Plan(samples_stack, digests)

    def _loop(self, note: PassNote) -> LoopData:
        loop = self._loops.get(note.loop) or LoopData(note.loop)
        if len(self._loops) < MAX_LOOPS:
            self._loops[note.loop] = loop
        loop.pass_id = note.id
        return loop

    def sampled(self, sample: Taken) -> None:
        """For each sample of the training thread, on the agent's."""
        profile = self._profile = self._profile or DataProfile(tracer.sites, in_worker=False)
        reading, starting = self.latest, self.starting
        loop = starting or (reading.loop if reading else None)
        number = loop.number if loop and tracer.in_phase else 0
        first = bool(starting or (reading and not reading.taken.count))
        profile.add(sample, tracer.native_id, number, first)

    def follow(self, iterator: Any, note: PassNote, digests: bool = False) -> IteratorState:
        key = id(iterator)
        if earlier := self.by_id.get(key):  # persistent workers keep their iterator
            self._on_freeing(key, earlier.id)(None)
        self._account_for_freed()
        gone = self._on_freeing(key, note.id)
        reading = IteratorState(note, iterator, gone, self._fetched_ns, self._loop(note))
        if reading.timer and digests:
            reading.timer.digests, reading.worth_timing_ns = contents.Digests(), 0
        self.latest = self.by_id[key] = reading
        if note.loader.num_workers:
            self.with_workers[key] = reading
        return reading

    def fill(self, message: Message) -> None:
        self._account_for_freed()
        for reading in list(self.by_id.values()):
            reading.send_fetches()
        times = self._profile.take() if self._profile else {}
        for loop in list(self._loops.values()):
            own = (reading for reading in list(self.by_id.values()) if reading.loop is loop)
            uncounted = sum(reading.taken.count - reading.looked_at for reading in own)
            more = max(loop.looks.batches + uncounted - loop.batches_sent, 0)
            if more or loop.number in times:
                starts = loop.passes - loop.passes_sent
                loop.batches_sent += more
                loop.passes_sent += starts
                spent = DataTimes(0, loop.pass_id, more, starts, False, times.get(loop.number, []))
                tracer.notes.append(spent)
        latest = self.latest
        message.queue = latest.queue() if latest else None

    def report_deaths(self) -> None:
        for reading in list(self.with_workers.values()):
            iterator = reading.reference()
            if not getattr(iterator, "_shutdown", True):
                reading.report_deaths(iterator)

    def clear(self) -> None:
        self.by_id.clear()
        self._freed.clear()
        self.with_workers.clear()
        self._loops.clear()
        if self._profile:
            self._profile.close()
        self.latest = self.starting = self._profile = None

    def _on_freeing(self, key: int, pass_id: int) -> Callable[[object], object]:
        """Stamps the end of a pass. It is made of C functions alone: ``system.weak`` says why."""
        words = marks.word(marks.LET_GO, pass_id), marks.word(marks.DROPPED, pass_id)
        present = zip(iter(get_ident, None), [False], strict=False)
        by_the_loop = map(eq, present, map(attrgetter("training_thread", "in_phase"), [tracer]))
        stamps = zip(iter(perf_counter_ns, None), map(words.__getitem__, by_the_loop), strict=False)
        freed = map(self._freed.append, map(self.by_id.pop, [key], [None]))
        return partial(next, zip(freed, map(tracer.marks.extend, stamps), strict=False))

    def _account_for_freed(self) -> None:
        while self._freed:
            with suppress(IndexError):  # another thread has taken it
                if reading := self._freed.popleft():
                    reading.send_fetches()
                    reading.loop.looks.batches += reading.taken.count - reading.looked_at
                    self._fetched_ns = reading.fetched_ns
                    if self.latest is reading:
                        self.latest = None


def _worth_timing_ns(note: PassNote) -> int:
    return TIMING_NS + TIMING_SAMPLE_NS * (note.loader.batch_size or 1)


def _name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
