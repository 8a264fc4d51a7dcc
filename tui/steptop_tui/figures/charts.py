"""Series of values, ready to plot."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from steptop.model import learning
from steptop.model.latest import latest_steps
from steptop.model.limits import LOSS
from steptop.model.metrics import logged_names, mean_step_us
from steptop.model.numbering import interpolated, step_number
from steptop.model.state import LoopState, RankState
from steptop.model.stats import Series
from steptop.model.steps import step_cost_us
from steptop.model.utilization import utilization
from steptop_tui.figures.step import Parts, in_order

ChartUnit = Literal["us", "bytes", "bytes/s", "share", "cores", "count", "number"]


@dataclass(frozen=True)
class Chart:
    """A value of None is unknown, and one of NaN was not finite."""

    name: str
    unit: ChartUnit
    values: tuple[float | None, ...]
    axis: Literal["step", "seconds"]
    first: float
    last: float
    latest: float | None = None
    limit: float | None = None
    not_finite: int = 0
    estimated: bool = False
    places: tuple[float, ...] = ()  # of the values along the axis, from 0 to 1; else even
    change: tuple[float, float] | None = None  # the means of the first and the latest values
    readings: int = 1  # that each value is the mean of
    highest: float | None = None  # of the readings


@dataclass(frozen=True)
class Trends:
    """The phases of the average step, at each stage of the run."""

    columns: tuple[Parts, ...]
    first_step: int
    last_step: int


def series_chart(
    name: str, unit: ChartUnit, series: Series | None, limit: float | None = None
) -> Chart | None:
    if series is None or not series.recent:
        return None
    values = tuple(math.nan if point.bad else point.mean for point in series.coarse)
    first_s, last_s = series.coarse[0].at_us / 1e6, series.recent[-1][0] / 1e6
    bad = sum(point.bad for point in series.coarse)
    return Chart(name, unit, values, "seconds", first_s, last_s, series.last, limit, bad)


def logged_charts(rank: RankState) -> tuple[Chart, ...]:
    """The loss comes first."""
    names = sorted(logged_names(rank), key=lambda name: name != LOSS)
    numbers = _numbers(rank)
    charts = (_logged_chart(rank, name, numbers) for name in names)
    return tuple(chart for chart in charts if chart)


def _numbers(rank: RankState) -> list[tuple[int, int]]:
    """Moments, and the step that training had reached at each."""
    known = []
    for loop in rank.loops.values():
        if loop.kind == "train" and loop.steps:
            known += [(bucket.at_us, bucket.number or bucket.first_step) for bucket in loop.history]
            known.append((loop.last_step_us, step_number(loop, loop.steps)))
    return sorted(known)


def _logged_chart(rank: RankState, name: str, numbers: list[tuple[int, int]]) -> Chart | None:
    """Evenly along the steps, as ``g`` takes them, however unevenly the value was read."""
    series = rank.logged[name]
    if (chart := series_chart(name, "number", series)) is None:
        return None
    chart = replace(
        chart,
        not_finite=learning.not_finite_count(rank, name),
        readings=series.width,
        highest=max((point.high for point in series.coarse if point.count), default=None),
    )
    if rank.found.get(name, 1) > 1:
        chart = replace(chart, name=f"{name}, {learning.source(rank, name)}")
    if name == LOSS:
        chart = replace(chart, change=_change(chart.values))
    if not numbers:
        return chart
    steps = [interpolated(numbers, point.at_us) for point in series.coarse]
    first, last = min(steps), interpolated(numbers, series.recent[-1][0])
    if last <= first or steps != sorted(steps):
        return chart
    places = tuple((step - first) / (last - first) for step in steps)
    return replace(chart, axis="step", first=first, last=last, places=places)


def _change(values: tuple[float | None, ...]) -> tuple[float, float] | None:
    """A single batch's loss is too noisy to tell whether the job learns."""
    count = max(len(values) // 8, 2)
    ends = [[v for v in part if v is not None] for part in (values[:count], values[-count:])]
    if len(values) < 2 * count or not all(ends):
        return None
    before, now = (sum(part) / len(part) for part in ends)
    return (before, now) if math.isfinite(before + now) else None


def step_chart(rank: RankState, loop: LoopState, whole: bool) -> Chart:
    steps = [] if whole else latest_steps(rank, loop)
    values: tuple[float, ...] = tuple(map(step_cost_us, steps))
    first = loop.steps - len(steps) + 1
    if not steps:
        values = tuple(mean_step_us([bucket]) for bucket in loop.history)
        first = 2
    return Chart("Step time", "us", values, "step", *step_range(loop, first))


def busy_chart(loop: LoopState) -> Chart | None:
    values = tuple(used.estimate if (used := utilization(b.busy)) else None for b in loop.history)
    if all(value is None for value in values):
        return None
    estimated = not loop.busy.exact
    return Chart(
        "Device busy", "share", values, "step", *step_range(loop), limit=1, estimated=estimated
    )


def history(loop: LoopState) -> Trends:
    names = in_order(loop.phases)
    columns = tuple(
        tuple((name, b.cost_us[name] / b.steps) for name in names if name in b.cost_us)
        for b in loop.history
    )
    return Trends(columns, *step_range(loop))


def step_range(loop: LoopState, first: int = 2) -> tuple[int, int]:
    return step_number(loop, min(first, loop.steps)), step_number(loop, loop.steps)
