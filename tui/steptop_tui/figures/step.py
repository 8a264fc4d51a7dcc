"""The average step of a loop, over its latest steps or over the whole run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from steptop.model import latest, metrics
from steptop.model.numbering import accumulation
from steptop.model.state import LoopState, RankState
from steptop.model.steps import away_us, step_cost_us
from steptop.protocol import phases
from steptop.protocol.entries import ESTIMATED, HOST_ONLY
from steptop_tui.figures.scope import loop_name

LARGE_PAUSES = 0.15

Parts = tuple[tuple[str, float], ...]  # a phase and its amount, in the phases' order


@dataclass(frozen=True)
class Bar:
    """One phase's part of the average step."""

    phase: str
    cost_us: float
    host_us: float
    share: float


@dataclass(frozen=True)
class StepFigures:
    """The average step."""

    loop: str
    count: int  # steps in the average
    whole: bool
    warmup: bool  # only the first step has been made
    mean_us: float
    p95_us: float | None
    samples_per_s: float | None
    samples_inferred: bool
    with_pauses_per_s: float | None  # samples, where the pauses between steps take a large share
    bars: tuple[Bar, ...]
    estimated: bool
    host_only: bool  # the device was not timed, so cost repeats host time
    partly_timed: bool  # some steps or some devices were not
    on_device: bool
    accumulates: int  # batches to each step that the header counts


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=metrics.phase_order)


def average_step(rank: RankState, loop: LoopState, whole: bool) -> StepFigures | None:
    if not loop.steps:
        return None
    steps = [] if whole else latest.window(rank, loop)
    totals, count = metrics.step_totals(loop)
    p95_us: float | None
    if steps:
        totals = latest.totals(loop, steps)
        count, samples = len(steps), sum(step.samples or 0 for step in steps)
        estimated = sum(step.basis == ESTIMATED for step in steps)
        untimed = sum(step.basis == HOST_ONLY for step in steps)
        p95_us = sorted(map(step_cost_us, steps))[count * 95 // 100]
    else:
        samples = sum(bucket.samples for bucket in loop.history) or loop.samples or 0
        estimated, untimed = loop.estimated_steps, loop.host_only_steps
        p95_us = loop.step_times.quantile_us(0.95)

    total_us = sum(times.cost_us for times in totals.values())
    host_only = rank.on_device and untimed >= count
    some_untimed = count / 10 < untimed < count
    return StepFigures(
        loop=loop_name(rank, loop),
        count=count,
        whole=not steps,
        warmup=loop.steps == 1,
        mean_us=total_us / count,
        p95_us=p95_us if count >= latest.LATEST_STEPS else None,
        samples_per_s=metrics.per_second(samples, total_us),
        samples_inferred=loop.samples_inferred,
        with_pauses_per_s=_with_pauses_per_s(rank, loop),
        bars=tuple(
            Bar(name, t.cost_us / count, t.host_us / count, t.cost_us / max(total_us, 1))
            for name, t in totals.items()
            # A phase that recurs keeps its row while it takes no time, so that rows do not jump.
            if t.cost_us or t.host_us or metrics.steady(loop, name).host_us
        ),
        estimated=not host_only and (estimated > 0 or rank.info.timing == "sampled"),
        host_only=host_only,
        partly_timed=bool(rank.info.other_devices) or (rank.on_device and some_untimed),
        on_device=rank.on_device,
        accumulates=accumulation(loop),
    )


def _with_pauses_per_s(rank: RankState, loop: LoopState) -> float | None:
    """The first start-up is no pause: it does not come again."""
    paused_us = sum(loop.paused_us.get(name, 0) for name in (phases.STARTUP, phases.TEARDOWN))
    paused_us += away_us(rank, loop)
    total_us = paused_us + loop.step_times.total_us
    if not loop.samples or paused_us <= LARGE_PAUSES * total_us:
        return None
    return loop.samples * 1e6 / total_us
