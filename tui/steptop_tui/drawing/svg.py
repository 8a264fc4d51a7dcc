"""The screen's charts as inline SVG. Colours are the CSS variables of the page around them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from itertools import groupby

from steptop import units
from steptop.reports.document import html_text
from steptop_tui.drawing.theme import swatch
from steptop_tui.figures.charts import Chart, Trends
from steptop_tui.figures.step import in_order

WIDTH, HEIGHT = 760, 200
LEFT, RIGHT, TOP, BOTTOM = 84, 752, 14, 176
OUTLIER = 3  # times the median: a taller column is cut off, so that it does not flatten the rest


def line_chart(chart: Chart) -> str:
    """The line breaks at an unknown value, and a cross marks one that was not finite."""
    finite = [value for value in chart.values if value is not None and math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=0)
    last = max(len(chart.values) - 1, 1)
    places = chart.places or [n / last for n in range(len(chart.values))]
    points = list(zip((_x(place) for place in places), chart.values, strict=True))
    marks = []
    for known, run in groupby(points, lambda p: p[1] is not None and math.isfinite(p[1])):
        if known:
            drawn = [f"{x:.1f},{_y(_share(value or 0, low, high)):.1f}" for x, value in run]
            marks.append(f'<polyline class="line" points="{" ".join([drawn[0], *drawn])}"/>')
        else:
            marks += [_flag(x, "×") for x, value in run if value is not None]
    levels = {0: low, 0.5: low / 2 + high / 2, 1: high} if high > low else {0.5: low}
    ticks = {at: f"{value:.4g}" for at, value in levels.items() if finite}
    bad = units.counted(chart.not_finite, "time")
    notes = [f"× NaN or infinite, {bad}"] if chart.not_finite else []
    if chart.readings > 1 and chart.highest is not None:
        notes.append(f"means of {chart.readings:,} readings; the highest was {chart.highest:.4g}")
    ends = [
        f"step {end:,.0f}" if chart.axis == "step" else units.clock(end)
        for end in (chart.first, chart.last)
    ]
    return _figure(chart.name, ticks, ends, marks, ". ".join(notes))


def phase_chart(title: str, trends: Trends, estimated: bool) -> str:
    """One stacked column for each stage of the run."""
    totals_us = [sum(max(cost, 0) for _, cost in column) for column in trends.columns]
    top_us = min(max(totals_us), OUTLIER * statistics.median(totals_us)) or max(totals_us) or 1
    width = (RIGHT - LEFT) / len(totals_us)
    marks = []
    for n, column in enumerate(trends.columns):
        x, below = LEFT + n * width, 0.0
        for phase, cost_us in column:
            above = min(below + max(cost_us, 0) / top_us, 1)
            label = html_text(f"{phase}: {units.about(units.duration_us(cost_us), estimated)}")
            marks.append(
                f'<rect x="{x:.1f}" y="{_y(above):.1f}" width="{width * 0.9:.1f}" '
                f'height="{_y(below) - _y(above):.1f}" style="fill:{_colour(phase)}">'
                f"<title>{label}</title></rect>"
            )
            below = above
        if totals_us[n] > top_us:
            marks.append(_flag(x + width * 0.45, "▲"))
    ticks = {at: units.about(units.duration_us(top_us * at), estimated) for at in (0.5, 1)}
    legend = [*_legend(trends)]
    if max(totals_us) > top_us:
        legend.append(f"▲ cut off: up to {units.duration_us(max(totals_us))}")
    ends = [f"step {end:,}" for end in (trends.first_step, trends.last_step)]
    return _figure(title, {0: "0", **ticks}, ends, marks, " ".join(legend))


def _legend(trends: Trends) -> Iterator[str]:
    for phase in in_order({phase for column in trends.columns for phase, _ in column}):
        yield f'<span><i style="background:{_colour(phase)}"></i>{html_text(phase)}</span>'


def _figure(
    title: str, ticks: dict[float, str], ends: list[str], marks: list[str], note: str
) -> str:
    grid = [
        f'<path class="grid" d="M{LEFT} {_y(at):.1f}H{RIGHT}"/>'
        f'<text x="{LEFT - 8}" y="{_y(at) + 4:.1f}" text-anchor="end">{label}</text>'
        for at, label in ticks.items()
    ]
    return (
        f"<figure><figcaption>{html_text(title)}</figcaption>\n"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{html_text(title)}">'
        f"{''.join(grid + marks)}"
        f'<text x="{LEFT}" y="{HEIGHT - 6}">{ends[0]}</text>'
        f'<text x="{RIGHT}" y="{HEIGHT - 6}" text-anchor="end">{ends[1]}</text></svg>\n'
        f'<p class="legend">{note}</p></figure>'
    )


def _flag(x: float, sign: str) -> str:
    return f'<text class="flag" x="{x:.1f}" y="{TOP - 3}" text-anchor="middle">{sign}</text>'


def _colour(phase: str) -> str:
    return f"var(--{swatch(phase).colour})"


def _share(value: float, low: float, high: float) -> float:
    """In halves, since the range of a diverging loss can overflow."""
    span = high / 2 - low / 2
    return (value / 2 - low / 2) / span if span else 0.5


def _x(place: float) -> float:
    return LEFT + place * (RIGHT - LEFT)


def _y(share: float) -> float:
    return BOTTOM - share * (BOTTOM - TOP)
