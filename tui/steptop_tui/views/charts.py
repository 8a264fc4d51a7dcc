"""Braille charts and the stacked history, each in a box that carries its axes."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence

from steptop import units
from steptop_tui.drawing.bars import FROM_BELOW, legend, stack
from steptop_tui.drawing.boxes import FRAME, box, message_box
from steptop_tui.drawing.layout import beside, joined, shares
from steptop_tui.drawing.rows import Block, Row, Styled, dim, runs, text
from steptop_tui.drawing.theme import Theme
from steptop_tui.figures.charts import Chart, ChartUnit, Trends
from steptop_tui.views import numbers

LABEL = 7  # columns for the figures of an axis, where they fit in that
SMALLEST = (38, 6)
_DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))  # left and right, from below
_ROUND = (1, 1.2, 1.6, 2, 2.4, 3, 4, 5, 6, 8, 10)
_HUGE = 1e300
_OUTLIER = 4  # times as far from the lowest value as nine in ten are
CLIPPED = ("▲", "warning bold")
CLIPPED_TERM = ("▲", "A value above the chart's top, cut off so that it does not flatten the rest. "
                "The bottom edge gives the highest, which a mean may hide.")  # fmt: skip


def round_up(amount: float) -> float:
    """To a round figure, so that an axis stays still while its values waver."""
    if amount < 1 / _HUGE:
        return 1
    power = 10.0 ** math.floor(math.log10(amount))
    return next((step * power for step in _ROUND if step * power >= amount), 10 * power)


@functools.lru_cache(maxsize=48)
def chart_box(chart: Chart, width: int, height: int) -> Block:
    if not chart.values:
        return message_box(chart.name, "", "From the second step on", width, height)
    known = sorted(v for v in chart.values if v is not None and abs(v) < _HUGE) or [0]
    low, high = _range(chart, known)
    labels = _labels(low, high, chart.unit, height - 2)
    columns = width - FRAME - len(labels[0]) - 1
    area = chart.unit != "number"
    plot = _plot(_resampled(chart, 2 * columns), low, high, height - 2, area)
    title = [text(chart.name, "bold")]
    if chart.unit == "cores" or chart.estimated:
        title.append(dim(" estimated" if chart.estimated else " cores"))
    latest = (
        [] if chart.latest is None else [Styled(numbers.value(chart.latest, chart.unit), "bold")]
    )
    if chart.change:
        before, now = (numbers.loss(mean) for mean in chart.change)
        latest = [dim(f"mean {before} to "), Styled(now, "bold")]
    if chart.not_finite:
        title.append(Styled(f" {chart.not_finite:,} NaN or inf", "critical bold"))
    if chart.axis == "step":
        first, last = f"step {chart.first:,.0f}", f"{chart.last:,.0f}"
    else:
        first, last = units.clock(chart.first), units.clock(chart.last)
    rows = [
        [dim(label), Styled("│", "border"), *row] for label, row in zip(labels, plot, strict=True)
    ]
    highest = known[-1] if chart.highest is None else chart.highest
    foot = [dim(first), *_peak(highest, high, chart.unit)]
    return box(title, rows, width, height, corner=latest, foot=foot, foot_corner=[dim(last)])


def _peak(highest: float, top: float, unit: ChartUnit) -> Row:
    if highest <= top:
        return []
    return [dim("  "), Styled(*CLIPPED), dim(f" {numbers.value(highest, unit)}")]


def chart_grid(charts: Sequence[Chart], width: int, height: int) -> Block:
    """As many as ``grid_room`` allows, filling the area."""
    charts = charts[: grid_room(width, height)]
    most_across, most_down = max(width // SMALLEST[0], 1), max(height // SMALLEST[1], 1)
    wanted = round(math.sqrt(len(charts) * height * 6 / width))
    down = min(max(wanted, math.ceil(len(charts) / most_across), 1), most_down, len(charts))
    block: Block = []
    for count, rows in zip(shares(len(charts), down), shares(height, down), strict=True):
        pairs = zip(charts[:count], shares(width, count), strict=True)
        block += beside(*(chart_box(chart, columns, rows) for chart, columns in pairs))
        charts = charts[count:]
    return block


def grid_room(width: int, height: int) -> int:
    return max(width // SMALLEST[0], 1) * max(height // SMALLEST[1], 1)


@functools.lru_cache(maxsize=2)
def history_box(history: Trends, width: int, height: int, look: Theme) -> Block:
    title = "Step time"
    if not history.columns:
        return message_box(title, "", "From the second step on", width, height)
    totals = [sum(amount for _, amount in parts) for parts in history.columns]
    high = round_up(min(max(totals), 2 * sorted(totals)[(len(totals) - 1) * 9 // 10]))
    labels = _labels(0, high, "us", height - 2)
    count, columns = len(history.columns), width - FRAME - len(labels[0]) - 1
    starts = [x * count // columns for x in range(columns + 1)]
    # Where several stages share a column, the slowest shows.
    picks = [
        max(range(start, max(end, start + 1)), key=totals.__getitem__)
        for start, end in itertools.pairwise(starts)
    ]
    stacks = {n: stack(history.columns[n], high, height - 2, look, FROM_BELOW) for n in set(picks)}
    for n, cells in stacks.items():
        if totals[n] > high:
            cells[-1] = CLIPPED
    rows = [
        [dim(label), Styled("│", "border"), *runs(stacks[n][-1 - y] for n in picks)]
        for y, label in enumerate(labels)
    ]
    first, last = [dim(f"step {history.first_step:,}")], [dim(f"{history.last_step:,}")]
    first += _peak(max(totals), high, "us")
    totals_us: Counter[str] = Counter()
    for parts in history.columns:
        totals_us.update(dict(parts))
    names = [name for name, us in totals_us.most_common() if us > sum(totals) / 100]
    corner = joined(legend(names, look), width - len(title) - 7)
    return box(title, rows, width, height, corner=corner, foot=first, foot_corner=last)


def _range(chart: Chart, known: Sequence[float]) -> tuple[float, float]:
    """``known`` is sorted. A few far outliers are left above the top."""
    low, high = known[0], known[-1]
    if chart.unit in ("us", "number") and not chart.limit:
        floor = low if chart.unit == "number" else 0
        usual = known[(len(known) - 1) * 9 // 10] - floor
        if len(known) >= 10 and 0 < _OUTLIER * usual < high - floor:
            high = floor + 2 * usual
    if chart.limit and chart.unit != "us" and high <= chart.limit * 1.05:
        return 0, chart.limit
    if chart.unit != "number":
        return 0, round_up(max(high, chart.limit or 0) * 1.02)
    step = round_up(max(high - low, abs(high) / 100) / 4 if high > low else abs(high))
    return math.floor(low / step - (low == high)) * step, (math.floor(high / step) + 1) * step


def _labels(low: float, high: float, unit: ChartUnit, height: int) -> list[str]:
    marks = {height - 1: low, 0: high}
    if height >= 8 or height in (5, 7):
        marks[height // 2] = (low + high) / 2
    labels = [numbers.value(marks[y], unit) if y in marks else "" for y in range(height)]
    labels = [
        "0" if marks.get(y) == 0 else label.replace(".0 ", " ") for y, label in enumerate(labels)
    ]
    widest = max(LABEL if unit in ("us", "bytes") else 4, *map(len, labels))
    return [label.rjust(widest) for label in labels]


def _resampled(chart: Chart, count: int) -> list[float | None]:
    """One value a dot. Where several share a dot, NaN wins, and then the most unusual."""
    values, size = chart.values, len(chart.values)
    places = chart.places
    if not places and size <= count and chart.unit != "number":
        return [values[x * size // count] for x in range(count)]
    places = places or tuple(n / max(size - 1, 1) for n in range(size))
    finite = sorted(v for v in values if v is not None and math.isfinite(v)) or [0]
    usual = finite[len(finite) // 2]

    def oddness(amount: float | None) -> float:
        return -1 if amount is None else math.inf if math.isnan(amount) else abs(amount - usual)

    at = [min(max(place, 0), 1) * (count - 1) for place in places]
    dots: list[float | None] = []
    for x in range(count):
        start, end = bisect.bisect_left(at, x - 0.5), bisect.bisect_left(at, x + 0.5)
        if start < end or start in (0, size):
            dots.append(max(values[start:end] or [values[min(start, size - 1)]], key=oddness))
        else:
            dots.append(_between(values, start - (at[start] - x) / (at[start] - at[start - 1])))
    return dots


def _between(values: Sequence[float | None], at: float) -> float | None:
    before, after = values[math.floor(at)], values[math.ceil(at)]
    if before is None or after is None or not math.isfinite(after - before):
        return values[round(at)]
    return before + (after - before) * (at % 1)


def _plot(
    values: list[float | None], low: float, high: float, height: int, area: bool
) -> list[Row]:
    columns, top = len(values) // 2, 4 * height - 1
    dots = [[0] * columns for _ in range(height)]
    solid = [0] * len(values)  # of an area: the rows that lie wholly under the line
    not_finite, clipped = set(), set()
    previous = None
    for x, amount in enumerate(values):
        if amount is None or not abs(amount) < _HUGE:
            previous = None
            if amount is not None:
                not_finite.add(x // 2)
            continue
        if amount > high:
            clipped.add(x // 2)
        y = max(round((min(amount, high) - low) / (high - low) * top), 0)
        if area:
            solid[x] = y // 4
            reach = range(y - y % 4, y + 1)
        else:
            start = (
                y if previous is None or previous == y else previous + (1 if y > previous else -1)
            )
            reach = range(min(y, start), max(y, start) + 1)
        for level in reach:
            dots[level // 4][x // 2] |= _DOTS[x % 2][level % 4]
        previous = y

    rows = []
    for level in reversed(range(height)):
        cells = []
        for x, edge in enumerate(dots[level]):
            under = 0x47 * (solid[2 * x] > level) | 0xB8 * (solid[2 * x + 1] > level)
            if x in not_finite:
                cells.append(("×", "critical"))
            elif x in clipped and level == height - 1:
                cells.append(CLIPPED)
            elif edge:
                cells.append((chr(0x2800 + (edge | under)), "accent"))
            else:
                cells.append((chr(0x2800 + under) if under else " ", "accent-faint"))
        rows.append(runs(cells))
    return rows
