"""The average step as one bar a phase, and the whole run as one stacked bar."""

from __future__ import annotations

from collections.abc import Sequence

from steptop import units
from steptop.model.metrics import NOT_WORK, Ceiling
from steptop_tui.drawing.action import Action
from steptop_tui.drawing.bars import bar, chip, stacked_bar
from steptop_tui.drawing.boxes import FRAME, box, pointer
from steptop_tui.drawing.layout import flowed, joined
from steptop_tui.drawing.rows import Block, Row, clickable, dim, gap, text, width_of
from steptop_tui.drawing.table import Column, RowTable, table_width
from steptop_tui.figures.overview import WholeRun
from steptop_tui.figures.step import Bar, Parts, StepFigures
from steptop_tui.views import do
from steptop_tui.views.base import Area
from steptop_tui.views.detail import ANY_BAR

WORTH_TELLING = 1.25  # a ceiling nearer than this is no reason to change anything
BUDGET_TERM = (
    "Whole run",
    "The run's time, without setup and idle time, as in a finding's share. The bottom edge has "
    "what it trained on each second since its first loop began, "
    "evaluation and saving included, and an estimate of steptop's own time in the job.",
)
WALL_TERM = (
    "By phase",
    "The same time by phase, over all loops.",
)
TERMS = (
    ("Step", "The mean time of a step, without the start-up and teardown of workers. p95: 19 steps "
     "in 20 were quicker. The box's bottom edge says which steps are meant. Where the "
     "script counts several batches as one step, the box is about one batch."),
    ("with pauses", "Samples a second over the whole run, with the workers' start-up and teardown "
     "between epochs counted. It shows where those take much time."),
    ("cost", "How far a phase moved the end of the job. The costs add up to the step. Loading that "
     "hides behind the device's work costs nothing."),
    ("host", "How long Python was in the phase: what a timer around it would read. It includes "
     "waits for earlier work on the device. On the CPU it equals the cost, and is left out."),
    ("~", "An estimate: only some steps were timed on the device."),
    ("communication", "Time in collectives that no other work hides, waits for slower ranks "
     "included. Enter on its bar lists them."),
    ("other", "Your code between the phases. Enter on a bar shows its lines."),
    ("as fast if", "At the bottom right of the bars: how fast the whole loop, pauses included, "
     "would be if the device (on the CPU, the model) never waited. Under 1.25x, that sets the "
     "pace."),
)  # fmt: skip


def largest(bars: Sequence[Bar], count: int) -> list[Bar]:
    """In their own order."""
    kept = sorted(bars, key=lambda part: -part.cost_us)[:count]
    return [part for part in bars if part in kept]


def opening(phase: str) -> Action:
    """Where a bar leads."""
    return do.DETAILS((phase, ANY_BAR), (phase,))


def step_box(step: StepFigures, ceiling: Ceiling | None, selected: int | None, area: Area) -> Block:
    bars = largest(step.bars, area.height - 2)
    name_width = min(max([10, *(len(part.phase) for part in bars)]), 18) + 1
    figures = [Column("cost", 9), Column("share", 5)]
    figures += [Column("host", 9)] if step.on_device else []
    length = area.width - FRAME - name_width - table_width(figures) - 4
    columns = [Column("", name_width, False), Column("", length, False), *figures]
    table, corner = RowTable(columns, area.width - FRAME), RowTable(figures, area.width)
    mark = "~" if step.estimated else ""
    rows = []
    for index, part in enumerate(bars):
        chosen = index == selected
        cells: list[str | Row] = [
            [pointer(chosen), text(part.phase, "bold" if chosen else "")],
            bar(part.phase, part.share, length, area.look),
            units.DASH if step.host_only else mark + units.duration_us(part.cost_us),
            units.share(part.share),
            [text(units.duration_us(part.host_us), "" if step.host_only else "dim")],
        ]
        rows.append(clickable(table.row(cells), opening(part.phase)))
    foot = _basis(step, len(step.bars) - len(bars))
    if area.run.long_phase and area.run.long_phase.unusual:
        foot.insert(1, text(" before this wait", "accent"))
    room = area.width - width_of(foot) - 2 * FRAME
    return box(
        _headline(step, area.width - table_width(figures) - 6),
        rows,
        area.width,
        area.height,
        corner=corner.row(corner.headings()),
        foot=foot,
        foot_corner=_ceiling(ceiling, area.run.device, room),
    )


def _headline(step: StepFigures, width: int) -> Row:
    rate = f"{units.about(units.number(step.samples_per_s), step.samples_inferred)} samples/s"
    if step.samples_per_s is None:
        rate = f"{units.number(1e6 / step.mean_us if step.mean_us else None)} steps/s"
    paused = step.with_pauses_per_s
    parts = [
        [
            text(
                f"{'Batch' if step.accumulates > 1 else 'Step'} {units.duration_us(step.mean_us)}",
                "bold",
            )
        ],
        [text(rate, "bold")],
        [text(f"{units.number(paused)} with pauses", "warning")] if paused else [],
        [dim(f"p95 {units.duration_us(step.p95_us)}")],
    ]
    return joined(parts, width)


def _basis(step: StepFigures, hidden: int) -> Row:
    steps = units.counted(step.count, "step")
    if step.accumulates > 1:
        steps = f"{step.count:,} batches, {step.accumulates} to a step"
    steps = f"{'all' if step.whole else 'last'} {steps}"
    row = [text(f"{step.loop}, {'first step' if step.warmup else steps}", "dim", do.AVERAGE())]
    if hidden:
        row.append(dim(f", {units.counted(hidden, 'more phase')}"))
    if step.host_only:
        row.append(text("  host time only: the device is not timed", "warning"))
    elif step.partly_timed:
        row.append(text("  partly timed", "warning"))
    elif step.estimated:
        row.append(text("  ~ estimated", "warning"))
    return row


def _ceiling(ceiling: Ceiling | None, device: str | None, room: int) -> Row:
    if ceiling is None:
        return []
    who = "model" if device == "cpu" else "device"
    if ceiling.speedup < WORTH_TELLING:
        return [dim(f"the {who} sets the pace")]
    figure = text(units.factor(ceiling.speedup))
    in_full = [figure, dim(f" as fast if the {who} never waited")]
    return in_full if width_of(in_full) <= room else [figure, dim(" without waits")]


def budget_box(run: WholeRun, width: int) -> Block:
    named = sorted(run.budget.named().items(), key=lambda part: -part[1])
    total_s = sum(time_s for _, time_s in named)
    work_s = total_s - run.budget.setup_s - run.budget.idle_s
    parts = [
        [dim(f"{name} "), text(units.share(time_s / work_s))]
        for name, time_s in named
        if name not in NOT_WORK and time_s > work_s / 200 > 0
    ]
    apart = [
        [dim(f"+ {units.duration(time_s)} {name}")]
        for name, time_s in named
        if name in NOT_WORK and time_s > total_s / 200
    ]
    rates = (
        (run.samples_per_s, run.samples_inferred, "samples/s"),
        (run.tokens_per_s, True, "tokens/s"),
    )
    pace = [
        [text(units.about(units.number(rate), rough)), dim(f" {unit}")]
        for rate, rough, unit in rates
        if rate
    ]
    own = []
    if run.overhead_s is not None and total_s:
        own = [dim(f"steptop ~{units.duration(run.overhead_s)} ({run.overhead_s / total_s:.1%})")]
    rows, foot = [joined(parts, width - FRAME)], joined(pace, width // 2)
    return box(
        "Whole run", rows, width, 3, corner=joined(apart, width // 2), foot=foot, foot_corner=own
    )


def wall_box(whole: Parts, area: Area) -> Block:
    """Its shares are of the same time as those of the findings beside it."""
    wall = tuple(part for part in whole if part[0] not in NOT_WORK)
    inner, total_us = area.width - FRAME, sum(amount for _, amount in wall)
    legend = [
        [*chip(phase, area.look), gap(), dim(units.share(amount / total_us))]
        for phase, amount in sorted(wall, key=lambda part: -part[1])
        if amount > total_us / 200
    ]
    rows = flowed(legend, inner)
    rows[:0] = [stacked_bar(wall, total_us, inner, area.look)] * (1 + (area.height >= 8))
    return box("By phase", rows, *area[:2], corner=[text(units.duration_us(total_us))])
