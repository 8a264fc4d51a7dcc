"""Reads the counters of a rank's DataLoader workers."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from steptop.assembly.ids import IdRegistry
from steptop.assembly.workers import WorkerFollower
from steptop.collector.monitors.stacks import StackReader
from steptop.protocol import counters, messages
from steptop.protocol.entries import (
    DataTimes,
    Entry,
    Fetched,
    Holder,
    OutOfMemory,
    Site,
    WorkerActivity,
    Workers,
    WorkerStatus,
)
from steptop.system.processes import FollowedProcess

MAX_WORKERS = 1024
LONGEST_TEARDOWN_US = 600_000_000  # its end may never be heard of
MAX_LISTED = 16  # in a tick, besides those with a sample that stands out

_NOTE: msgspec.msgpack.Decoder[messages.WorkerEntry] = msgspec.msgpack.Decoder(messages.WorkerEntry)
_ACTIVITIES: dict[int, WorkerActivity] = {
    counters.FETCHING: "fetching",
    counters.COLLATING: "collating",
    counters.IDLE: "idle",
}


class WorkerProcess:
    """One worker, as its file of counters last showed it."""

    def __init__(self, folder: Path, status: WorkerStatus, first_pass: int) -> None:
        self.status = status
        self.first_pass = first_pass  # by the agent's id
        self.stack = StackReader(folder, status.pid)
        self.header = array("q", bytes(8 * counters.HEADER))
        self.finished_us: deque[int] = deque(maxlen=counters.RING)
        self.joined = False
        self.liveness = FollowedProcess(status.pid)
        self._path = counters.counters_path(folder, status.pid)
        self._notes_read = 0
        self._sites: dict[int, int] = {}

    def slots(self) -> array[int]:
        """Empty until the worker has written them."""
        slots = array("q")
        with suppress(OSError, EOFError, ValueError), self._path.open("rb") as file:
            slots.fromfile(file, counters.SIZE // 8)
        return (
            slots if len(slots) == counters.SIZE // 8 and slots[counters.SINCE_NS] else array("q")
        )

    def read(self, rank: int, origin_us: int, now_us: int) -> Fetched | None:
        slots, before, old = self.slots(), self.header, self.status
        if slots:
            self.header = slots[: counters.HEADER]
        header = self.header
        activity = _ACTIVITIES.get(header[counters.ACTIVITY], "starting")
        since_us = header[counters.SINCE_NS] // 1000 - origin_us
        if activity == "starting":
            since_us = old.since_us
        index = header[counters.INDEX] if activity == "fetching" else counters.NO_INDEX
        if old.activity == "exited" or (header == before and not self.liveness.is_alive()):
            since_us = old.since_us if old.activity == "exited" else now_us
            activity, index = "exited", counters.NO_INDEX
        shown = None if index == counters.NO_INDEX else index
        self.status = WorkerStatus(old.pass_id, old.worker, old.pid, activity, since_us, shown)

        totals = (counters.BATCHES, counters.WALL_US, counters.CPU_US, counters.COLLATE_US)
        batches, wall_us, cpu_us, collate_us = (header[at] - before[at] for at in totals)
        if batches <= 0:
            for slot in totals:  # the worker is in the middle of adding a batch
                header[slot] = before[slot]
            return None
        last = header[counters.BATCHES]
        numbers = range(last - min(batches, counters.RING - 1), last)
        fetches = [counters.read_fetch(slots, number) for number in numbers]
        for fetch in fetches:
            fetch.start_us -= origin_us
        self.finished_us.extend(fetch.start_us + fetch.wall_us for fetch in fetches)
        slow = [fetch for fetch in fetches[:-MAX_LISTED] if fetch.slowest_index is not None]
        listed = slow[:MAX_LISTED] + fetches[-MAX_LISTED:]
        if header[counters.PASS_BATCHES] == len(fetches) and listed[0] is not fetches[0]:
            listed.insert(0, fetches[0])  # the first of a pass is known by its place
        totals, gc_us = (batches, wall_us, cpu_us, collate_us), sum(f.gc_us for f in fetches)
        return Fetched(rank, old.pass_id, old.worker, *totals, listed, gc_us)

    def read_notes(self, rank: int, ids: IdRegistry, origin_us: int) -> Iterator[Entry]:
        """Those that the header last showed."""
        start, self._notes_read, ring = self._notes_read, self.header[counters.NOTES_END], b""
        if start == self._notes_read:
            return
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(counters.SIZE)
            ring = file.read(counters.NOTES_SIZE)
        with suppress(msgspec.DecodeError, ValueError):
            for note in map(_NOTE.decode, counters.read_notes(ring, start, self._notes_read)):
                match note:
                    case Site():
                        self._sites[note.id] = ids.site(note)
                        continue
                    case Holder() | OutOfMemory():
                        note.at_us, note.site = note.at_us - origin_us, self._site(note.site)
                        yield replace(note, rank=rank, worker=self.status.worker)
                        continue
                    case DataTimes():
                        for time in note.times:
                            time.site, time.inner = self._site(time.site), self._site(time.inner)
                yield replace(note, rank=rank, pass_id=self.status.pass_id)

    def _site(self, own: int) -> int:
        return self._sites.get(own, 0)

    def made_by(self, at_us: int) -> int:
        """Batches of the present pass."""
        return self.header[counters.PASS_BATCHES] - sum(end > at_us for end in self.finished_us)

    def remove_files(self) -> None:
        self.stack.remove()
        with suppress(OSError):
            self._path.unlink()


class WorkerMonitor(WorkerFollower):
    """A rank's workers. One that has exited stays listed until the wait for it is over."""

    def __init__(
        self,
        rank: int,
        folder: Path,
        origin_us: int,
        ids: IdRegistry,
        emit: Callable[[Entry], None],
    ) -> None:
        self.workers: list[WorkerProcess] = []
        self._rank, self._folder, self._origin_us, self._emit = rank, folder, origin_us, emit
        self._ids = ids
        self.libraries: list[str] = []  # folders whose code is not the user's
        self._shown: list[WorkerStatus] = []

    def add(self, note: messages.WorkerNote, pass_id: int, at_us: int) -> None:
        if len(self.workers) < MAX_WORKERS:
            status = WorkerStatus(pass_id, note.worker, note.pid, "starting", at_us)
            self.workers.append(WorkerProcess(self._folder, status, note.pass_id))

    def reassign(self, first_pass: int, pass_id: int) -> None:
        for worker in self.workers:
            if worker.first_pass == first_pass:
                worker.status = replace(worker.status, pass_id=pass_id, index=None)

    def joined(self, pass_id: int) -> None:
        for worker in self._of(pass_id):
            worker.joined = True

    def last_index(self, pid: int) -> int | None:
        for worker in self.workers:
            if worker.status.pid == pid and len(slots := worker.slots()):
                return None if slots[counters.INDEX] == counters.NO_INDEX else slots[counters.INDEX]
        return None

    def serves(self, pass_id: int) -> bool:
        return bool(self._of(pass_id))

    def _of(self, pass_id: int) -> list[WorkerProcess]:
        return [worker for worker in self.workers if worker.status.pass_id == pass_id]

    def ready(self, queue: messages.Queue, pass_id: int, at_us: int) -> int | None:
        """Torch's own count of outstanding batches includes those that are finished."""
        workers = self._of(pass_id)
        if not workers:
            return None
        made = sum(max(0, worker.made_by(at_us)) for worker in workers)
        return max(0, min(made - queue.consumed, queue.outstanding, queue.capacity))

    def collect(self, now_us: int, last: bool = False) -> None:
        for worker in list(self.workers):
            if fetched := worker.read(self._rank, self._origin_us, now_us):
                self._emit(fetched)
            for note in worker.read_notes(self._rank, self._ids, self._origin_us):
                self._emit(note)
            status = worker.status
            overdue = status.activity == "exited" and now_us - status.since_us > LONGEST_TEARDOWN_US
            if last or worker.joined or overdue:
                if crash := worker.stack.crash(now_us, self.libraries):
                    self._emit(replace(crash, kind="worker", rank=self._rank))
                worker.remove_files()
                self.workers.remove(worker)
        statuses = [worker.status for worker in self.workers]
        if statuses != self._shown:
            self._shown = statuses
            self._emit(Workers(self._rank, statuses))
