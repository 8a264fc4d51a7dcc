"""Applies ticks to the state. The collector, viewers and replays all go through here.

A new entry takes one ``case``: in ``_apply_to_rank`` if it has a ``rank``, and else in ``apply``.
"""

from __future__ import annotations

from msgspec.structs import replace

from steptop.model import (
    collectives,
    driver_windows,
    failure,
    inside,
    learning,
    limits,
    memory_events,
    progress,
    stalls,
    throttling,
)
from steptop.model.state import (
    Compiles,
    Death,
    HostState,
    Line,
    LoopState,
    PassState,
    RankState,
    SlowSample,
    WorkerTotals,
)
from steptop.model.stats import Series
from steptop.model.steps import add_stretch, loop_of
from steptop.model.utilization import add_profile
from steptop.protocol import entries as e

KEPT_FETCHES = 64
KEPT_REPLIES = 64
KEPT_OUTPUT = 32_000
READING_US = 1_000_000  # the time that a reading of the system looks back over


def fold(host: HostState, tick: e.Tick) -> None:
    host.seq, host.now_us = tick.seq, tick.at_us
    for entry in tick.entries:
        apply(host, entry)
    stalls.follow(host)
    for rank in host.ranks.values():
        for lines in (rank.lines, *(loop.lines for loop in rank.loops.values())):
            limits.keep_largest(host, lines, limits.LINES, _line_us, "lines")


def _line_us(line: Line) -> int:
    return max(line.cost_us, line.host_us)


def apply(host: HostState, entry: e.Entry) -> None:
    """Entries may refer to others that damage has removed, so nothing is taken to exist."""
    match entry:
        case e.Stretch():
            add_stretch(_rank(host, entry.rank), entry, host.now_us)
        case e.RunInfo():
            host.info = entry
        case e.Site():
            host.sites[entry.id] = entry
        case e.SystemReading():
            _add_system(host, entry)
        case e.Output():
            host.output = (host.output + entry.text)[-KEPT_OUTPUT:]
            host.output_skipped += entry.skipped
            host.output_end = entry.end
        case e.Alert():
            host.alerts = limits.latest_events(host, [*host.alerts, entry], "alerts")
        case e.Notice():
            if entry.stepped_aside:
                host.stepped_aside = host.stepped_aside or entry.text
            limits.add_notice(host, entry.text)
        case e.CommandReply():
            host.replies = [*host.replies, entry][-KEPT_REPLIES:]
        case e.Stopped():
            host.stopped = entry
        case e.Failed():
            failure.add_failure(host, entry)
        case e.Ended():
            host.ended = entry
            memory_events.note_early_kill(host)
        case _:
            _apply_to_rank(host, _rank(host, entry.rank), entry)


def _apply_to_rank(host: HostState, rank: RankState, entry: e.Entry) -> None:
    match entry:
        case e.Heartbeat():
            rank.pulse = entry
        case e.Fetched():
            _add_fetches(host, rank, entry)
        case e.ModuleTimes() | e.SampledLines() | e.LineRuns() | e.GilHeld():
            inside.add(loop_of(rank, entry.loop).inside, entry)
        case e.Workers():
            rank.workers = entry.workers
        case e.RankInfo():
            if entry.pid != rank.info.pid:
                if rank.ended:
                    failure.forget_failures(host, rank)
                rank.ended = rank.pulse = rank.communication.awaiting = None
            rank.info = entry
        case e.LoopInfo():
            loop = rank.loops.setdefault(entry.id, LoopState(entry.id, entry.site, entry.dataset))
            loop.inferred, loop.others = entry.inferred, entry.others
            loop.samples_inferred = entry.inferred or entry.sizes_assumed
        case e.PassBegan():
            _begin_pass(host, rank, entry)
        case e.PassEnded() if entry.id in rank.passes:
            rank.passes[entry.id].ended_us = entry.at_us
            rank.passes[entry.id].exhausted = entry.exhausted
        case e.WorkersJoined() if entry.pass_id in rank.passes:
            rank.passes[entry.pass_id].workers_alive = entry.alive
        case e.BatchSize() if entry.pass_id in rank.passes:
            epoch = rank.passes[entry.pass_id]
            epoch.length = entry.length or epoch.length
            loop_of(rank, epoch.loop).batch_bytes = entry.nbytes or None
        case e.BatchContents() | e.DataTimes() | e.SampleDigests() | e.UnusedBatches():
            if entry.pass_id in rank.passes:
                loop_of(rank, rank.passes[entry.pass_id].loop).data.add(entry)
        case e.WorkerDied():
            readings = host.system.processes if host.system else []
            last = next((reading for reading in readings if reading.pid == entry.pid), None)
            system = replace(host.system, processes=[]) if host.system else None
            deaths = [*rank.deaths, Death(entry, last, system)]
            rank.deaths = limits.latest_events(host, deaths, "dead workers")
        case e.GcPauses() if rank.current_loop:
            site = entry.site if entry.explicit else 0
            loop = loop_of(rank, rank.current_loop)
            loop.data_gc_us += entry.pause_us * entry.fetching
            line = loop.gc.setdefault(site, Line("gc"))
            line.count += entry.count
            line.host_us += entry.pause_us
            line.max_us = max(line.max_us, entry.pause_us if entry.count == 1 else 0)
        case e.Compilation():
            _add_compile(rank, entry)
        case e.Condition():
            rank.observed.setdefault(entry.what, entry)
        case e.Logged():
            learning.add_scripts_own(host, rank, entry)
        case e.Learning():
            learning.add_found(host, rank, entry)
        case e.StepNumber():
            rank.next_step = entry.step
        case e.NotFinite():
            rank.not_finite = entry
        case e.Saved():
            learning.add_save(rank, entry)
        case e.Count():
            progress.add_count(rank, entry)
        case e.Overhead():
            rank.own_us = entry.own_us
        case e.DeviceMemory():
            memory_events.add_reading(rank, entry)
            _plot(rank.series, "device_allocated", host.now_us, entry.allocated)
            _plot(rank.series, "device_peak", host.now_us, entry.step.peak if entry.step else None)
        case e.OutOfMemory():
            memory_events.add_error(rank, entry)
        case e.Holder():
            memory_events.add_holder(host, rank, entry)
        case e.DriverReading():
            _add_driver(host, rank, entry)
        case e.Stack():
            rank.stacks = [*(s for s in rank.stacks if s.worker != entry.worker), entry]
        case e.Profiling():
            rank.profiling = entry
        case e.Profile() if entry.steps > 0:
            rank.profile = entry
            add_profile(rank, entry.busy_us or 0, entry.steps)
        case e.Collectives():
            collectives.add(host, rank, entry)
        case e.Parallelism():
            rank.communication.wrapper = entry
        case e.Awaiting():
            rank.communication.awaiting = entry if entry.name else None
        case e.RankEnded():
            rank.ended = entry


def _rank(host: HostState, number: int) -> RankState:
    if number not in host.ranks:
        host.ranks[number] = RankState(e.RankInfo(number, pid=0))
    return host.ranks[number]


def _plot(series: dict[str, Series], name: str, at_us: int, value: float | None) -> None:
    if value is not None:
        series.setdefault(name, Series()).add(at_us, float(value))


def _begin_pass(host: HostState, rank: RankState, entry: e.PassBegan) -> None:
    if moved := rank.passes.get(entry.id):  # its first step showed that it is another loop's
        former = loop_of(rank, moved.loop)
        former.passes.remove(entry.id)
        former.pass_count -= 1
    loop = loop_of(rank, entry.loop)
    loop.pass_count += 1
    rank.passes[entry.id] = PassState(
        entry.id, entry.loop, loop.pass_count, entry.at_us, entry.loader, entry.length, entry.reused
    )
    loop.passes.append(entry.id)
    if len(loop.passes) > limits.PASSES:
        rank.passes.pop(loop.passes.pop(0), None)
        limits.met(host, f"Only the latest {limits.PASSES:,} epochs of a loop are listed.")


def _add_fetches(host: HostState, rank: RankState, entry: e.Fetched) -> None:
    if entry.pass_id not in rank.passes:
        return
    epoch = rank.passes[entry.pass_id]
    if entry.worker == 0 and entry.listed and epoch.first_fetch_us is None:
        epoch.first_fetch_us = entry.listed[0].wall_us
    loop = loop_of(rank, epoch.loop)
    if entry.worker == e.IN_PROCESS:
        worker = loop.in_process
    else:
        worker = loop.workers.setdefault(entry.worker, WorkerTotals())
    worker.batches += entry.batches
    worker.wall_us += entry.wall_us
    worker.cpu_us += entry.cpu_us
    worker.collate_us += entry.collate_us
    worker.gc_us += entry.gc_us
    worker.recent = (worker.recent + entry.listed)[-KEPT_FETCHES:]
    for fetch in entry.listed:
        worker.durations.add(fetch.wall_us)
        if fetch.slowest_index is not None:
            sample = loop.slow_samples.setdefault(fetch.slowest_index, SlowSample())
            sample.count += 1
            sample.total_us += fetch.slowest_us
            sample.max_us = max(sample.max_us, fetch.slowest_us)
    limits.keep_largest(
        host, loop.slow_samples, limits.SLOW_SAMPLES, lambda sample: sample.total_us, "slow samples"
    )


def _add_compile(rank: RankState, entry: e.Compilation) -> None:
    first = Compiles(entry.function, first_us=entry.duration_us)
    compiles = rank.compiles.setdefault(entry.definition, first)
    compiles.count += 1
    compiles.total_us += entry.duration_us
    compiles.last_at_us, compiles.caller = entry.at_us, entry.caller
    compiles.reason = entry.reason or compiles.reason


def _add_driver(host: HostState, rank: RankState, entry: e.DriverReading) -> None:
    if rank.driver:
        elapsed_us = host.now_us - rank.driver_at_us
        for reason in entry.throttle_reasons or ():
            rank.throttled_us[reason] = rank.throttled_us.get(reason, 0) + elapsed_us
        throttling.follow_clock(rank, entry, elapsed_us)
    rank.driver, rank.driver_at_us = entry, host.now_us
    driver_windows.add_reading(rank, entry, host.now_us)
    _plot(rank.series, "driver_utilization", host.now_us, entry.utilization)


def _add_load(rank: RankState, own: e.ProcessReading, system: e.SystemReading, now_us: int) -> None:
    loop = rank.loops.get(rank.current_loop)
    if loop is None or not loop.history or own.cpu is None or system.cpu is None:
        return
    stepping = now_us - loop.last_step_us <= max(READING_US, loop.step_times.max_us)
    if stepping and now_us - loop.history[0].at_us >= READING_US:
        loop.load.readings += 1
        loop.load.own += own.cpu
        loop.load.job += system.cpu
        loop.load.queued += system.run_queue or 0
        loop.load.throttled += system.quota_throttled or 0


def _add_system(host: HostState, entry: e.SystemReading) -> None:
    if (entry.oom_kills or 0) > ((host.system and host.system.oom_kills) or 0):
        host.oom_killed_us = host.now_us
    host.system = entry
    for name in ("cpu", "machine_cpu", "run_queue", "memory", "shm_used", "read_per_s"):
        _plot(host.series, name, host.now_us, getattr(entry, name))
    workers: dict[int, list[int | None]] = {}
    for process in entry.processes:
        if process.worker is not None:
            workers.setdefault(process.rank, []).append(process.private)
        elif process.rank in host.ranks:
            for name in ("private", "pinned", "open_files"):
                _plot(host.ranks[process.rank].series, name, host.now_us, getattr(process, name))
            if process.open_files_limit:
                host.ranks[process.rank].open_files_limit = process.open_files_limit
            _add_load(host.ranks[process.rank], process, entry, host.now_us)
    for number, sizes in workers.items():
        if number in host.ranks and None not in sizes:
            total = sum(size or 0 for size in sizes)
            _plot(host.ranks[number].series, "workers_private", host.now_us, total)
