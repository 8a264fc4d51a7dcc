"""The Trace Event Format, which ui.perfetto.dev opens. A rank is a process, and a lane a thread."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TextIO

from steptop.model.busy import may_launch
from steptop.model.state import HostState
from steptop.protocol import entries as e
from steptop.protocol import phases
from steptop.units import about

TraceEvent = dict[str, object]

JOB = -1  # stands for a rank, for what belongs to none


def write_perfetto(host: HostState, ticks: Iterable[e.Tick], out: TextIO) -> None:
    trace, separator = _Trace(host), "\n"
    out.write('{"displayTimeUnit":"ms","traceEvents":[')
    for event in trace.events(ticks):
        out.write(separator + json.dumps(event, separators=(",", ":")))
        separator = ",\n"
    out.write("\n]}\n")


def _pid(rank: int) -> int:
    return rank + 2  # Perfetto takes 0 for the idle task


class _Trace:
    """Turns entries into trace events."""

    def __init__(self, host: HostState) -> None:
        self._job = host
        self._lanes: dict[tuple[int, str], int] = {}
        self._steps: Counter[tuple[int, int]] = Counter()  # by rank and loop
        self._loops: dict[tuple[int, int], int] = {}  # by rank and pass
        self._device_free_us: dict[int, int] = {}  # by rank: the end of its latest slice
        self._whole = True  # no tick is missing so far, so steps can be numbered

    def events(self, ticks: Iterable[e.Tick]) -> Iterator[TraceEvent]:
        for seq, tick in enumerate(ticks, 1):
            self._whole = tick.seq == seq
            for entry in tick.entries:
                yield from self._events_of(entry, tick.at_us)
        names = {JOB: self._job.info.name if self._job.info else "job"}
        names |= {number: f"rank {number}" for number in self._job.ranks}
        for rank, name in names.items():
            yield {"ph": "M", "name": "process_name", "pid": _pid(rank), "args": {"name": name}}
        for (rank, name), lane in self._lanes.items():
            place = {"pid": _pid(rank), "tid": lane}
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": name}}

    def _events_of(self, entry: e.Entry, now_us: int) -> Iterator[TraceEvent]:
        match entry:
            case e.Stretch():
                yield from self._host(entry)
                yield from self._device(entry)
            case e.PassBegan():
                self._loops[entry.rank, entry.id] = entry.loop
            case e.Fetched():
                yield from self._worker(entry)
            case e.Alert():
                rank = JOB if entry.rank is None else entry.rank
                moment = {"ph": "i", "s": "p", "ts": entry.at_us, "pid": _pid(rank)}
                yield {**moment, "name": entry.rule, "args": {"message": entry.message}}
            case e.Logged():
                yield from _counters(entry.rank, entry.at_us, "logged", entry.values)
            case e.SystemReading():
                figures = {"CPU (cores)": entry.cpu, "memory (bytes)": entry.memory}
                yield from _counters(JOB, now_us, "job", figures)
            case e.DeviceMemory():
                yield from _counters(
                    entry.rank, now_us, "device", {"memory (bytes)": entry.allocated}
                )
            case e.DriverReading():
                name = f"utilization by {entry.source}"
                yield from _counters(entry.rank, now_us, "device", {name: entry.utilization})

    def _host(self, stretch: e.Stretch) -> Iterator[TraceEvent]:
        rank, at_us = stretch.rank, stretch.start_us
        if stretch.step:
            self._steps[rank, stretch.loop] += 1
            length_us = sum(span.host_us for span in stretch.spans)
            number = self._steps[rank, stretch.loop] if self._whole else None
            facts: TraceEvent = {"step": number, "samples": stretch.samples}
            name = f"{self._kind(rank, stretch.loop)} step"
            yield self._slice(rank, "host", name, at_us, length_us, facts)
        for span in stretch.spans:
            facts = {"cost_us": span.cost_us}
            if span.phase not in phases.LOADER and (where := self._job.where(span.ref)):
                facts["where"] = where
            if span.host_us:
                yield self._slice(rank, "host", span.phase, at_us, span.host_us, facts)
            at_us += span.host_us

    def _device(self, stretch: e.Stretch) -> Iterator[TraceEvent]:
        rank = self._job.ranks.get(stretch.rank)
        if rank is None or not rank.on_device or stretch.basis == e.HOST_ONLY:
            return
        lane, at_us = f"device {rank.info.device}", stretch.start_us + stretch.lag_us
        # Estimates may overlap, and Perfetto drops a slice that straddles another's end.
        free_us = self._device_free_us.get(stretch.rank, 0)
        for span in stretch.spans:
            idle = not may_launch(span)
            name = about(
                f"idle: {span.phase}" if idle else span.phase, stretch.basis == e.ESTIMATED
            )
            began_us, at_us = max(at_us, free_us), at_us + span.cost_us
            if at_us > began_us:
                facts: TraceEvent = {"cost_us": span.cost_us, "certainly_busy_us": span.busy_us}
                yield self._slice(stretch.rank, lane, name, began_us, at_us - began_us, facts)
                free_us = self._device_free_us[stretch.rank] = at_us

    def _worker(self, fetched: e.Fetched) -> Iterator[TraceEvent]:
        loop = self._loops.get((fetched.rank, fetched.pass_id), 0)
        maker = "loader" if fetched.worker == e.IN_PROCESS else f"worker {fetched.worker}"
        lane = f"{maker} of {self._kind(fetched.rank, loop)} loop {loop}"
        for fetch in fetched.listed:
            facts: TraceEvent = {"samples": fetch.samples, "cpu_us": fetch.cpu_us}
            if fetch.slowest_index is not None:
                facts |= {"slowest_index": fetch.slowest_index, "slowest_us": fetch.slowest_us}
            yield self._slice(fetched.rank, lane, "batch", fetch.start_us, fetch.wall_us, facts)
            if collate_us := min(fetch.collate_us, fetch.wall_us):
                at_us = fetch.start_us + fetch.wall_us - collate_us
                yield self._slice(fetched.rank, lane, "collate", at_us, collate_us, {})

    def _kind(self, rank: int, loop: int) -> str:
        loops = self._job.ranks[rank].loops if rank in self._job.ranks else {}
        return loops[loop].kind if loop in loops else "unknown"

    def _slice(
        self, rank: int, lane: str, name: str, at_us: int, length_us: int, facts: TraceEvent
    ) -> TraceEvent:
        # Thread ids are shared by all processes, and one that equals a pid is its main thread.
        tid = self._lanes.setdefault((rank, lane), 1_000_000 + len(self._lanes))
        place = {"pid": _pid(rank), "tid": tid, "ts": at_us, "dur": length_us}
        return {"ph": "X", "name": name, **place, "args": facts}


def _counters(
    rank: int, at_us: int, group: str, values: Mapping[str, float | None]
) -> Iterator[TraceEvent]:
    """Perfetto names a track by the event and then its argument, as in "logged loss"."""
    for name, value in values.items():
        if value is not None and math.isfinite(value):
            place = {"pid": _pid(rank), "ts": at_us}
            yield {"ph": "C", "name": group, **place, "args": {name: value}}
