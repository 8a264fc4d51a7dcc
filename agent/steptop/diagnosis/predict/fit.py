"""Fits the pipeline model to a recorded loop."""

from __future__ import annotations

import math
from dataclasses import replace
from statistics import fmean

from steptop.diagnosis.predict.model import Pipeline
from steptop.model import metrics
from steptop.model.state import HostState, Load, LoopState, PassState, RankState
from steptop.protocol import phases
from steptop.protocol.entries import Loader

FRESH_INTERPRETER_S = 1.5  # a guess at one worker's imports, where it is not forked
EFFICIENCY_CORE = 1 / 3  # a guess at what one of Apple's slow cores is worth


def in_full_cores(cores: float, efficiency_cores: int | None) -> float:
    return cores - (efficiency_cores or 0) * (1 - EFFICIENCY_CORE)


def starts_afresh(host: HostState, rank: RankState, loader: Loader) -> bool:
    """Whether its workers import the script anew, or would if it had any.

    That is the default on macOS, and everywhere from Python 3.14.
    """
    if loader.start_method:
        return loader.start_method != "fork"
    version = tuple(int(part) for part in rank.info.python.split(".")[:2] if part.isdecimal())
    return version >= (3, 14) or (host.info is not None and host.info.platform == "darwin")


def fills(load: Load, cores: float) -> bool:
    """Whether the job itself keeps its cores busy."""
    return load.job >= 0.8 * cores * load.readings


def crowded_out(load: Load, cores: float) -> bool:
    """Whether the job waits for cores that other programs hold."""
    waits = load.readings > 0 and load.queued >= max(0.3 * load.readings, 0.4 * load.job)
    return waits and not fills(load, cores)


def observe(host: HostState, rank: RankState, loop: LoopState) -> Pipeline | None:
    """None where too little is known, or the loop is more than one loader and one consumer."""
    passes, loader, load = (
        metrics.recent_passes(rank, loop),
        metrics.loader_of(rank, loop),
        loop.load,
    )
    cores = host.cores
    if not (
        loader and cores and loop.steps >= metrics.FEWEST_STEPS and metrics.costs_known(rank, loop)
    ):
        return None
    if any(epoch.loader != loader for epoch in passes) or metrics.feeders_of(rank, loop):
        return None
    made = [*loop.workers.values()] if loader.num_workers else [loop.in_process]
    wall_us, cpu_us = sum(maker.wall_us for maker in made), sum(maker.cpu_us for maker in made)
    if phases.DATA not in loop.phases or (loader.num_workers and not wall_us):
        return None

    steps = loop.steps - 1
    pace_s, wait_s = (
        metrics.steady_us(loop) / steps / 1e6,
        metrics.steady_us(loop, phases.DATA) / steps / 1e6,
    )
    step_s, threads = pace_s - wait_s, 1 if rank.on_device else rank.info.threads
    overlap_s = 0.0
    if loader.num_workers:
        fetch_s = (metrics.fetch_us(loop) or 0) / 1e6
    else:
        fetch_s = metrics.steady(loop, phases.DATA).host_us / steps / 1e6
        overlap_s = max(0.0, fetch_s - wait_s)
    fetch_cpu_s = fetch_s * min(1.0, cpu_us / wall_us) if wall_us else fetch_s
    step_cpu_s = step_s
    if load.readings:
        own_cpu_s = load.own / load.readings * pace_s
        step_cpu_s = max(0.0, own_cpu_s - (0 if loader.num_workers else fetch_cpu_s))

    # Time spent waiting for a core looks like I/O, which more workers would seem to hide.
    queueing = load.queued / load.job if load.job else 0.0
    computing_s = 0.0 if rank.on_device else min(step_s, step_cpu_s / threads)
    if not fills(load, cores):
        computing_s = 0.0  # the step waits for other programs, and will go on doing so
    if crowded_out(load, cores):
        cores = load.job / load.readings
    elif host.system:
        cores = in_full_cores(cores, host.system.efficiency_cores)
    pipeline = Pipeline(
        fetch_s=max(fetch_cpu_s, fetch_s - fetch_cpu_s * queueing),
        fetch_cpu_s=fetch_cpu_s,
        step_s=max(computing_s, step_s - computing_s * queueing),
        step_cpu_s=step_cpu_s,
        cores=max(cores / len(host.ranks), 0.05),
        batches=_batches(passes),
        workers=loader.num_workers,
        passes=max(1, loop.pass_count),
        persistent=loader.persistent_workers,
        prefetch=loader.prefetch_factor or 2,
        spread=_spread(loop),
        overlap_s=overlap_s,
    )
    return _with_overheads(pipeline, passes, starts_afresh(host, rank, loader))


def _batches(passes: list[PassState]) -> int:
    finished = [epoch.steps for epoch in passes if epoch.ended_us is not None and epoch.steps]
    return round(fmean(finished)) if finished else max(passes[-1].length or 1, passes[-1].steps)


def _spread(loop: LoopState) -> float:
    times = [worker.durations for worker in loop.workers.values()]
    count, total_us = sum(each.count for each in times), sum(each.total_us for each in times)
    if not total_us:
        return 0.0
    return math.sqrt(max(0.0, count * sum(each.squares for each in times) / total_us**2 - 1))


def _with_overheads(pipeline: Pipeline, passes: list[PassState], afresh: bool) -> Pipeline:
    if not pipeline.workers:
        return replace(pipeline, launch_s=FRESH_INTERPRETER_S) if afresh else pipeline
    cold = [epoch for epoch in passes if epoch.number == 1 or not pipeline.persistent]
    launches_us = [epoch.startup_us - (epoch.first_fetch_us or 0) for epoch in cold if epoch.steps]
    exits_us = [epoch.teardown_us for epoch in passes if epoch.teardown_us]
    each = pipeline.workers * 1e6
    return replace(
        pipeline,
        launch_s=max(0.0, fmean(launches_us)) / each if launches_us else pipeline.launch_s,
        exit_s=fmean(exits_us) / each if exits_us else pipeline.exit_s,
    )
