"""The job's process tree against the limits of its machine or container."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from msgspec.structs import replace

from steptop.collector.sensors.base import SensedProcess, Sensor, Targets
from steptop.collector.sensors.memory import KillCount, MemorySurvey
from steptop.collector.sensors.processes import ProcessSample, sample
from steptop.protocol.entries import Entry, ProcessReading, SystemReading
from steptop.system.cgroup import Cgroup, Quota
from steptop.system.cores import efficiency_cores
from steptop.system.memory import machine_memory

SHARED_MEMORY = "/dev/shm"
SHORTEST_INTERVAL_S = 0.2  # processor time is counted in hundredths of a second


class SystemSensor(Sensor):
    figures = "the processes' CPU and memory"
    core_share = 0.004
    follows_members = True
    eager_s = 15.0

    def __init__(self, survey: MemorySurvey, clock: Callable[[], float] = time.monotonic) -> None:
        self._survey, self._clock = survey, clock
        self._processes: dict[int, psutil.Process] = {}
        self._cgroups: dict[int, Cgroup] = {}  # by the pid of a rank
        self.kills = KillCount(Cgroup(os.getpid()))
        self._usual_private: int | None = None  # of a worker
        # As of the last reading:
        self._read_at: float | None = None
        self._samples: dict[int, ProcessSample] = {}
        self._readings: dict[int, ProcessReading] = {}
        self._machine_busy_s = 0.0
        self._periods: dict[Path, tuple[int, int]] = {}

    def read(self, targets: Targets) -> list[Entry]:
        now, samples, busy_s = self._clock(), self._sample_all(targets), _machine_busy_s()
        elapsed_s = 0.0 if self._read_at is None else now - self._read_at
        # A worker that is new to us is new altogether, but others may have run for long.
        workers = {process.pid for process in targets.processes if process.worker is not None}
        before = dict.fromkeys(workers & samples.keys(), ProcessSample()) | self._samples

        def rate(amount: float | None) -> float | None:
            known = amount is not None and elapsed_s >= SHORTEST_INTERVAL_S
            return round(max(amount or 0, 0) / elapsed_s, 3) if known else None

        readings = {}
        for process in targets.processes:
            usage, last = samples.get(process.pid), before.get(process.pid)
            if usage and not usage.exited:
                cpu = rate(usage.own_cpu_s - last.own_cpu_s) if last else None
                readings[process.pid] = self._reading(process, usage, cpu)
            elif process.worker is not None and process.pid in self._readings:
                # Kept until its end is known, because a dead worker's last memory is evidence.
                readings[process.pid] = replace(self._readings[process.pid], cpu=None)

        cgroups = self._cgroups_of(targets)
        quotas = {quota for cgroup in cgroups if (quota := cgroup.quota())}
        limit, available = _memory_room(cgroups[0])
        shm_used, shm_limit = _shared_memory()
        reading = SystemReading(
            processes=list(readings.values()),
            cpu=rate(_gain(before, samples, lambda usage: usage.cpu_s)),
            cores=_cores(samples, quotas),
            machine_cpu=rate(busy_s - self._machine_busy_s),
            run_queue=rate(_waited_s(before, samples)),
            quota_throttled=self._throttled(quotas),
            memory=self._tree_memory(targets, samples),
            memory_available=available,
            memory_limit=limit,
            shm_used=shm_used,
            shm_limit=shm_limit,
            read_per_s=rate(_gain(before, samples, lambda usage: usage.read_bytes)),
            oom_kills=self.kills.read(),
            efficiency_cores=efficiency_cores(),
        )
        self._read_at, self._machine_busy_s = now, busy_s
        self._samples, self._readings = samples, readings
        return [reading]

    def blank(self, targets: Targets) -> list[Entry]:
        return [SystemReading()]

    def _sample_all(self, targets: Targets) -> dict[int, ProcessSample]:
        """A process is followed until it is reaped, when its counters pass to its parent."""
        for pid in (targets.pids | self._survey.descendants) - self._processes.keys():
            with contextlib.suppress(psutil.Error):
                self._processes[pid] = psutil.Process(pid)
        ranks = {rank.pid for rank in targets.ranks}
        samples = {
            pid: usage
            for pid, process in self._processes.items()
            if (usage := sample(process, self._samples.get(pid), pid in ranks))
        }
        self._processes = {pid: self._processes[pid] for pid in samples}
        return samples

    def _reading(
        self, process: SensedProcess, usage: ProcessSample, cpu: float | None
    ) -> ProcessReading:
        # Pages that a rank lends to its forked workers are still its own.
        private: int | None = usage.anonymous + usage.pinned
        if process.worker is not None:
            private = self._survey.private(process.pid, usage.anonymous)
            self._usual_private = private or self._usual_private
        return ProcessReading(
            process.pid,
            process.rank,
            process.worker,
            cpu=cpu,
            rss=usage.rss,
            private=private,
            threads=usage.threads,
            open_files=usage.open_files,
            open_files_limit=usage.open_files_limit,
            stopped=usage.stopped,
            pinned=usage.pinned if process.worker is None and psutil.LINUX else None,
        )

    def _tree_memory(self, targets: Targets, samples: dict[int, ProcessSample]) -> int | None:
        """Ranks share only files with each other; their children add only what is private."""
        ranks = {rank.pid: samples[rank.pid] for rank in targets.ranks if rank.pid in samples}
        if not ranks or all(usage.exited for usage in ranks.values()):
            return None
        total = sum(usage.anonymous + usage.pinned for usage in ranks.values())
        total += max(0, *(usage.rss - usage.anonymous - usage.pinned for usage in ranks.values()))
        for pid, usage in samples.items():
            if pid not in ranks and not usage.exited:
                private = self._survey.private(pid, usage.anonymous)
                if private is None and pid in targets.pids:  # its turn is yet to come
                    private = self._usual_private
                    if private is None:
                        return None
                total += private or 0
        return total

    def _cgroups_of(self, targets: Targets) -> list[Cgroup]:
        pids = [rank.pid for rank in targets.ranks]
        for pid in set(pids) - self._cgroups.keys():
            self._cgroups[pid] = Cgroup(pid)
            self.kills.follow(self._cgroups[pid])
        self._cgroups = {pid: self._cgroups[pid] for pid in pids}
        return list(self._cgroups.values())

    def _throttled(self, quotas: set[Quota]) -> float | None:
        before, self._periods = self._periods, {quota.folder: quota.periods() for quota in quotas}
        shares = [
            (hits - before[folder][1]) / max(periods - before[folder][0], 1)
            for folder, (periods, hits) in self._periods.items()
            if folder in before
        ]
        return max(shares, default=None)


def _gain(
    before: dict[int, ProcessSample],
    now: dict[int, ProcessSample],
    counter: Callable[[ProcessSample], float | None],
) -> float | None:
    """Of the whole tree, with the processes that came and went between the two readings."""
    gains = [
        count - (counter(before[pid]) or 0)
        for pid, usage in now.items()
        if pid in before and (count := counter(usage)) is not None
    ]
    reaped = [usage for pid, usage in before.items() if pid not in now and usage.parent in now]
    inherited = 0 if psutil.MACOS else sum(counter(usage) or 0 for usage in reaped)
    return sum(gains) - inherited if gains else None


def _waited_s(before: dict[int, ProcessSample], now: dict[int, ProcessSample]) -> float | None:
    waits_ns = [
        max(waited_ns - before[pid].waited_ns.get(thread, 0), 0)
        for pid in now.keys() & before.keys()
        for thread, waited_ns in now[pid].waited_ns.items()
    ]
    return sum(waits_ns) / 1e9 if waits_ns else None


def _cores(samples: dict[int, ProcessSample], quotas: set[Quota]) -> float | None:
    allowed = {core for usage in samples.values() for core in usage.affinity or ()}
    limits = [len(allowed) or os.cpu_count(), sum(quota.cores for quota in quotas)]
    return min((float(limit) for limit in limits if limit), default=None)


def _machine_busy_s() -> float:
    times = psutil.cpu_times()
    busy = ("user", "nice", "system", "irq", "softirq")
    return float(sum(getattr(times, name, 0.0) for name in busy))


def _memory_room(cgroup: Cgroup) -> tuple[int, int | None]:
    total, available = machine_memory()
    limit, left = cgroup.memory() or (total, total)
    return min(limit, total), None if available is None else min(left, available)


def _shared_memory() -> tuple[int | None, int | None]:
    try:
        disk = os.statvfs(SHARED_MEMORY)
    except OSError:
        return None, None
    if not disk.f_blocks:  # mounted without a size, and then without a count
        return None, None
    return (disk.f_blocks - disk.f_bfree) * disk.f_frsize, disk.f_blocks * disk.f_frsize
