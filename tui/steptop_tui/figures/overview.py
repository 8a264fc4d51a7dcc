"""The first screen's figures."""

from __future__ import annotations

from dataclasses import dataclass

from steptop.model import budget
from steptop.model.budget import RunBudget
from steptop.model.metrics import Ceiling, ceiling
from steptop.model.state import RankState
from steptop.protocol.entries import SystemReading
from steptop_tui.figures import charts
from steptop_tui.figures.charts import Chart, Trends
from steptop_tui.figures.device import Device, device
from steptop_tui.figures.scope import Scope
from steptop_tui.figures.step import Parts, StepFigures, average_step, in_order
from steptop_tui.figures.workers import Pool, pool


@dataclass(frozen=True)
class WholeRun:
    """The run's budget, and its pace over all of it."""

    budget: RunBudget
    samples_per_s: float | None
    tokens_per_s: float | None
    samples_inferred: bool
    overhead_s: float | None


@dataclass(frozen=True)
class Overview:
    """The figures of the Overview."""

    step: StepFigures
    history: Trends
    logged: tuple[Chart, ...]
    device: Device | None
    system: SystemReading | None
    threads: int
    pool: Pool | None
    wall: Parts  # all of the rank's time, in us
    ceiling: Ceiling | None
    whole_run: WholeRun


def overview(scope: Scope) -> Overview | None:
    """None until the first step."""
    rank, loop = scope.rank, scope.loop
    step = average_step(rank, loop, scope.whole) if loop else None
    if loop is None or step is None:
        return None
    return Overview(
        step=step,
        history=charts.history(loop),
        logged=charts.logged_charts(rank),
        device=device(scope),
        system=scope.host.system,
        threads=rank.info.threads,
        pool=None if scope.over else pool(scope),
        wall=_wall(rank),
        whole_run=WholeRun(
            budget.budget(scope.host, rank, scope.host.now_us),
            budget.samples_per_s(scope.job),
            budget.tokens_per_s(scope.job),
            budget.are_samples_inferred(scope.job),
            budget.overhead_s(rank),
        ),
        ceiling=ceiling(rank, loop),
    )


def _wall(rank: RankState) -> Parts:
    """A stall that still lasts has not been booked yet, and may be most of the run."""
    costs_us = {name: times.cost_us for name, times in rank.phases.items()}
    if stall := rank.open_stall:
        costs_us[stall.phase] = costs_us.get(stall.phase, 0) + stall.until_us - stall.since_us
    return tuple((name, costs_us[name]) for name in in_order(costs_us))
