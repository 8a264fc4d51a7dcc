"""The latest stretch of time, as lanes for the host, the device and each worker."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from steptop.analysis.snapshot.charts import Chart, step_chart
from steptop.analysis.snapshot.scope import Scope, loop_name
from steptop.analysis.steps import likely_busy_us, step_cost_us
from steptop.wire import phases
from steptop.wire.entries import ESTIMATED, HOST_ONLY

COLLATE = "collate"


class Piece(NamedTuple):
    start_us: int
    end_us: int
    phase: str


class TimedSpan(NamedTuple):
    phase: str
    host_us: int
    cost_us: int
    idle_us: int  # of the device, by the estimate
    where: str | None


class StepMark(NamedTuple):
    start_us: int
    end_us: int
    loop: str
    number: int  # within its loop
    cost_us: int
    spans: tuple[TimedSpan, ...]


class Slow(NamedTuple):
    number: int
    start_us: int
    cost_us: int
    seen_us: int  # seek here, on the first host's clock, to find it among the latest
    overall: int


@dataclass(frozen=True)
class Timeline:
    first_us: int
    last_us: int
    clock_offset_us: int  # add it to get the first host's clock
    usual_step_us: float
    estimated: bool
    host: tuple[Piece, ...]
    device: tuple[Piece, ...] | None  # None on the CPU, or where it is not timed
    workers: tuple[tuple[Piece, ...], ...]
    steps: tuple[StepMark, ...]
    slowest: tuple[Slow, ...]
    times: Chart


def timeline(scope: Scope) -> Timeline | None:
    rank, job, loop = scope.rank, scope.job, scope.loop
    if not rank.recent or loop is None or not loop.steps:
        return None
    host: list[Piece] = []
    device: list[Piece] = []
    for stretch in rank.recent:
        host_us, device_us = stretch.start_us, stretch.start_us + stretch.lag_us
        for span in stretch.spans:
            host.append(Piece(host_us, host_us := host_us + span.host_us, span.phase))
            device_us += span.cost_us
            # A blocking copy leaves no work queued, yet it is the device that copies.
            busy_us = span.cost_us if span.phase == phases.TRANSFER else likely_busy_us(span)
            if stretch.basis == HOST_ONLY:
                device.append(Piece(device_us - span.cost_us, device_us, phases.UNKNOWN))
            elif busy_us:
                device.append(Piece(device_us - busy_us, device_us, span.phase))
    end_us = host[-1].end_us if host else job.now_us
    pulse, usual_us = rank.pulse, loop.step_times.quantile_us(0.5) or max(loop.cost_us, 1)
    if pulse and not scope.over and job.now_us - pulse.since_us > max(2 * usual_us, 1e6):
        host.append(Piece(max(pulse.since_us, end_us), job.now_us, pulse.phase))
        end_us = job.now_us
    elif scope.over:
        end_us = max(loop.last_step_us + rank.recent[-1].lag_us, rank.recent[0].start_us + 1)
    offset_us = scope.clock_offset_us
    timed = rank.info.device != "cpu" and any(one.basis != HOST_ONLY for one in rank.recent)
    return Timeline(
        first_us=rank.recent[0].start_us,
        last_us=end_us,
        clock_offset_us=offset_us,
        usual_step_us=usual_us,
        estimated=any(one.basis == ESTIMATED for one in rank.recent),
        host=tuple(host),
        device=tuple(device) if timed else None,
        workers=tuple(_worker_lane(scope, number) for number in sorted(loop.workers)),
        steps=_steps(scope),
        slowest=tuple(
            Slow(s.step, s.start_us, s.cost_us, s.seen_us + offset_us, s.overall)
            for s in loop.slowest
        ),
        times=step_chart(rank, loop, whole=False),
    )


def _steps(scope: Scope) -> tuple[StepMark, ...]:
    rank, marks = scope.rank, []
    numbers = {loop.id: loop.steps for loop in rank.loops.values()}
    names = {loop.id: loop_name(rank, loop) for loop in rank.loops.values()}
    places: dict[int, str | None] = {0: None}
    for one in reversed(rank.recent):
        if not one.step or one.loop not in numbers:
            continue
        spans = []
        for span in one.spans:
            site = 0 if span.phase in phases.LOADER else span.ref
            if site not in places:
                places[site] = scope.job.where(site)
            idle_us = 0 if span.phase == phases.TRANSFER else span.cost_us - likely_busy_us(span)
            spans.append(TimedSpan(span.phase, span.host_us, span.cost_us, idle_us, places[site]))
        end_us = one.start_us + sum(span.host_us for span in spans)
        name, number = names[one.loop], numbers[one.loop]
        marks.append(StepMark(one.start_us, end_us, name, number, step_cost_us(one), tuple(spans)))
        numbers[one.loop] -= 1
    return tuple(reversed(marks))


def _worker_lane(scope: Scope, number: int) -> tuple[Piece, ...]:
    assert scope.loop is not None
    totals, pieces = scope.loop.workers[number], []
    if totals.batches > len(totals.recent) > 0:
        pieces.append(Piece(0, totals.recent[0].start_us, phases.UNKNOWN))
    for fetch in totals.recent:
        end_us = fetch.start_us + fetch.wall_us
        pieces.append(Piece(fetch.start_us, end_us - fetch.collate_us, phases.DATA))
        pieces.append(Piece(end_us - fetch.collate_us, end_us, COLLATE))
    for status in () if scope.over else scope.rank.workers:
        ours = status.worker == number and status.pass_id in scope.loop.passes
        if ours and status.activity in ("fetching", "collating"):
            start_us = max(status.since_us, pieces[-1].end_us if pieces else 0)
            phase = phases.DATA if status.activity == "fetching" else COLLATE
            pieces.append(Piece(start_us, max(scope.job.now_us, start_us), phase))
    return tuple(pieces)
