"""Fills the structs of ``schema`` from a job's state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import asdict

from steptop.diagnosis import rules
from steptop.model import budget, learning, metrics
from steptop.model.data_parts import data_parts
from steptop.model.failure import failure
from steptop.model.job import Job
from steptop.model.memory import device_use
from steptop.model.numbering import accumulation
from steptop.model.profile import compute
from steptop.model.progress import job_progress
from steptop.model.state import HostState, Line, LoopState, PassState, RankState, Times
from steptop.model.stats import Series
from steptop.model.steps import away_us, interruptions_us
from steptop.model.utilization import rank_utilization, utilization
from steptop.protocol import phases
from steptop.reports import model, schema
from steptop.reports.profile import operations, profile_report
from steptop.reports.sections import communication

_RUN_KEYS = ("id", "name", "command", "started_at", "version")


def report(job: Job) -> dict[str, Any]:
    """What ``steptop report --json`` prints."""
    plain: dict[str, Any] = schema.for_json(build_report(job))
    return plain


def build_report(job: Job) -> schema.Report:
    return schema.Report(
        status=job.status,
        exit_code=job.exit_code,
        stepped_aside=job.stepped_aside,
        **{key: getattr(job.info, key, None) for key in _RUN_KEYS},
        duration_s=_seconds_if_known(max((host.now_us for host in job), default=None)),
        overhead_s=budget.job_overhead_s(job),
        failure=failure(job),
        progress=job_progress(job),
        budget=budget.job_budget(job),
        samples_per_s=budget.samples_per_s(job),
        tokens_per_s=budget.tokens_per_s(job),
        hosts=[_host(host) for host in job],
        ranks=[_rank(host, rank) for host, rank in job.ranks],
        findings=rules.diagnose(job),
        not_judged=rules.not_judged(job),
        notices=job.notices,
        limits_met=job.limits_met,
        settings=job.settings,
        is_trace=job.is_trace,
    )


def _host(host: HostState) -> schema.HostReport:
    system, empty = host.system, Series()
    return schema.HostReport(
        host=host.info.host if host.info else None,
        platform=host.info.platform if host.info else None,
        status=host.status,
        ranks=sorted(host.ranks),
        cores=host.cores,
        mean_cpu=host.series.get("cpu", empty).mean(),
        peak_memory=_peak_bytes(host.series.get("memory", empty)),
        memory_limit=system.memory_limit if system else None,
        oom_kills=system.oom_kills if system else None,
    )


def _rank(host: HostState, rank: RankState) -> schema.RankReport:
    info = rank.info
    loops = [loop for loop in rank.loops.values() if loop.steps or not loop.feeds]
    values = {name: _logged(rank, name) for name in metrics.logged_names(rank)}
    return schema.RankReport(
        rank=info.rank,
        device=info.device,
        wall_s=_seconds(rank.wall_us),
        phases=_phases(rank.phases),
        unaccounted_s=_seconds(rank.wall_us - sum(times.cost_us for times in rank.phases.values())),
        utilization=rank_utilization(rank),
        loops=[_loop(host, rank, loop) for loop in loops],
        host=host.info.host if host.info else None,
        world_size=info.world_size,
        device_name=info.device_name,
        timing=info.timing,
        untimed_devices=info.other_devices,
        probes_off=info.probes_off,
        python=info.python or None,
        torch=info.torch or None,
        threads=info.threads,
        restarts=info.restarts,
        step=rank.step,
        error=rank.ended.error if rank.ended else None,
        now=_now(host, rank),
        lines=_lines(host, rank.lines),
        device_memory=_device_memory(host, rank),
        driver=_driver(rank),
        operators=operations(rank.profile.operators if rank.profile else ()),
        kernels=operations(rank.profile.kernels if rank.profile else ()),
        profile=profile_report(rank.profile),
        communication=communication.build(host, rank),
        logged={n: value for n, value in values.items() if not learning.is_optimizers(rank, n)},
        optimizer={n: value for n, value in values.items() if learning.is_optimizers(rank, n)},
    )


def _now(host: HostState, rank: RankState) -> schema.NowReport | None:
    if rank.pulse is None or host.ended or (rank.ended and rank.ended.clean):
        return None
    return schema.NowReport(
        phase=rank.pulse.phase,
        where=host.where(rank.pulse.site),
        for_s=_seconds(max(host.now_us - rank.pulse.since_us, 0)),
        awaited_worker=rank.pulse.awaited,
        workers=[schema.ActivityReport(each.worker, each.activity) for each in rank.workers],
    )


def _device_memory(host: HostState, rank: RankState) -> schema.MemoryReport | None:
    if rank.memory is None or (use := device_use(host, rank)) is None:
        return None
    step = use.step
    return schema.MemoryReport(
        allocated=rank.memory.allocated,
        peak_allocated=use.peak,
        reserved=use.reserved,
        limit=use.limit,
        free=use.free,
        room=use.room,
        step_peak=step.peak if step else None,
        step_peak_exact=step.exact if step else None,
        peak_phase=step.phase if step else None,
        parts=step.parts if step else None,
        phase_peaks=step.phases if step else {},
        batch_size=use.batch_size,
        fitting_batch_size=use.fitting_batch_size,
    )


def _driver(rank: RankState) -> schema.DriverReport | None:
    if rank.driver is None:
        return None
    latest = {k: v for k, v in asdict(rank.driver).items() if k not in ("rank", "source")}
    series = rank.series.get("driver_utilization", Series())
    return schema.DriverReport(
        source=rank.driver.source,
        mean_utilization=series.mean(since_us=rank.first_step_us or 0),
        throttled_s=_seconds_each(rank.throttled_us),
        latest=latest,
    )


def _logged(rank: RankState, name: str) -> schema.LoggedReport:
    series = rank.logged[name]
    return schema.LoggedReport(
        last=series.last if math.isfinite(series.last or 0) else None,
        min=min((point.low for point in series.coarse), default=None),
        max=max((point.high for point in series.coarse), default=None),
        not_finite=learning.not_finite_count(rank, name),
        source=learning.source(rank, name),
    )


def _loop(host: HostState, rank: RankState, loop: LoopState) -> schema.LoopReport:
    times = loop.step_times
    first_us = [t.cost_us for name, t in loop.warmup.items() if name not in phases.NOT_STEP_TIME]
    done = compute(rank, loop)
    return schema.LoopReport(
        kind=loop.kind,
        main=loop is metrics.main_loop(rank),
        steps=loop.steps,
        steps_inferred=loop.inferred,
        samples_inferred=loop.samples_inferred and loop.samples is not None,
        others=loop.others,
        samples=loop.samples,
        optimizer_steps=_optimizer_steps(rank, loop),
        accumulation=accumulation(loop),
        phases=_phases(loop.phases),
        passes=[_epoch(epoch) for epoch in metrics.passes_of(rank, loop)],
        workers=_workers(loop),
        where=host.where(loop.site),
        dataset=loop.dataset,
        wall_s=_seconds(loop.cost_us),
        pass_count=loop.pass_count,
        samples_per_s=metrics.per_second(loop.samples, loop.cost_us + away_us(rank, loop)),
        step_s=schema.StepReport(
            first=_seconds(sum(first_us)) if loop.steps else None,
            mean=_seconds_if_known(times.mean_us),
            p50=_seconds_if_known(times.quantile_us(0.5)),
            p95=_seconds_if_known(times.quantile_us(0.95)),
            max=_seconds_if_known(times.max_us if times.count else None),
        ),
        phase_step_s=_seconds_each(metrics.step_costs_us(loop)),
        estimated_steps=loop.estimated_steps,
        host_only_steps=loop.host_only_steps,
        utilization=utilization(loop.busy),
        ceiling=metrics.ceiling(rank, loop),
        pause_s=_seconds_each(loop.paused_us),
        interrupted_s=_seconds_each(interruptions_us(rank, loop)),
        lines=_lines(host, loop.lines),
        flops_per_step=done.flops_per_step,
        mfu=done.mfu,
        compute=done if done.flops_per_step or done.why_not else None,
        modules=model.modules(rank, loop),
        model_lines=model.lines(host, loop),
        batch_bytes=loop.batch_bytes,
        copy_bytes_per_s=metrics.copy_rate(rank, loop),
        data_parts=_data_parts(host, loop),
        batch=loop.data.contents.tensors if loop.data.contents else [],
        tokens=metrics.tokens(loop),
        tokens_per_s=metrics.tokens_per_s(rank, loop),
        padding=metrics.padding(loop),
        other_loaders=[
            schema.FeederReport(
                host.where(feeder.site), feeder.dataset, _workers(feeder), _data_parts(host, feeder)
            )
            for feeder in metrics.feeders_of(rank, loop)
            if not feeder.steps
        ],
    )


def _optimizer_steps(rank: RankState, loop: LoopState) -> int | None:
    """Unknown where a compiled function or a missing probe may have hidden them."""
    hidden = phases.COMPILED in loop.phases or "optimizer" in rank.info.probes_off
    return loop.optimizer_steps or (None if hidden and loop.kind == "train" else 0)


def _epoch(epoch: PassState) -> schema.EpochReport:
    return schema.EpochReport(
        number=epoch.number,
        steps=epoch.steps,
        samples=epoch.samples or None,
        loader=epoch.loader,
        startup_s=_seconds(epoch.startup_us),
        teardown_s=_seconds(epoch.teardown_us),
        wall_s=_seconds(epoch.wall_us),
        mean_step_s=_seconds(epoch.step_us / epoch.steps) if epoch.steps else None,
        length=epoch.length,
        exhausted=epoch.exhausted,
        pause_s=_seconds_each(epoch.pause_us) or None,
    )


def _workers(loop: LoopState) -> list[schema.WorkerReport]:
    return [
        schema.WorkerReport(
            id=number,
            batches=worker.batches,
            busy_s=_seconds(worker.wall_us),
            cpu_s=_seconds(worker.cpu_us),
            collate_s=_seconds(worker.collate_us),
        )
        for number, worker in sorted(loop.workers.items())
    ]


def _data_parts(host: HostState, loop: LoopState) -> list[schema.DataPartReport]:
    size = metrics.batch_size(loop)
    return [
        schema.DataPartReport(
            name=part.name,
            kind=part.kind,
            where=host.where(site),
            text=host.sites[site].text if site in host.sites else None,
            share=round(part.share, 4),
            per_sample_s=round(part.time_us / size / 1e6, 9) if size else None,
            per_batch_s=_seconds(part.time_us),
            waiting=part.blocked,
            waiting_for_threads=part.contending,
        )
        for part in data_parts(loop)
        for site in [part.site or part.inner]
    ]


def _lines(host: HostState, lines: dict[int, Line]) -> list[schema.LineReport]:
    timed = [(site, line) for site, line in lines.items() if line.cost_us or line.host_us]
    timed.sort(key=lambda item: -max(item[1].cost_us, item[1].host_us))
    return [
        schema.LineReport(
            where=host.where(site),
            text=host.sites[site].text if site in host.sites else None,
            phase=line.phase,
            cost_s=_seconds(line.cost_us),
            host_s=_seconds(line.host_us),
        )
        for site, line in timed
    ]


def _phases(times: dict[str, Times]) -> dict[str, schema.PhaseReport]:
    return {
        name: schema.PhaseReport(_seconds(times[name].cost_us), _seconds(times[name].host_us))
        for name in sorted(times, key=metrics.phase_order)
    }


def _peak_bytes(series: Series) -> int | None:
    return max((round(point.high) for point in series.coarse if point.count), default=None)


def _seconds(duration_us: float) -> float:
    return round(duration_us / 1e6, 6)


def _seconds_if_known(duration_us: float | None) -> float | None:
    return None if duration_us is None else _seconds(duration_us)


def _seconds_each(durations_us: Mapping[str, float]) -> dict[str, float]:
    return {name: _seconds(duration_us) for name, duration_us in durations_us.items()}
