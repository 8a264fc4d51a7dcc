"""Lanes for the host, the device and each worker, on one clock."""

from __future__ import annotations

from collections.abc import Sequence

from steptop import units
from steptop.model.steps import KEPT_STRETCHES, step_cost_us
from steptop.protocol import phases
from steptop_tui.drawing.action import Action
from steptop_tui.drawing.bars import bar, chip, legend
from steptop_tui.drawing.boxes import FRAME, box, message_box, pointer
from steptop_tui.drawing.layout import beside, fit, joined
from steptop_tui.drawing.lists import Selection
from steptop_tui.drawing.rows import Block, Row, clickable, dim, gap, text
from steptop_tui.drawing.table import Column, RowTable, table_width
from steptop_tui.figures.scope import Scope
from steptop_tui.figures.step import in_order
from steptop_tui.figures.timeline import LanePiece, StepMark, TimedSpan, Timeline, timeline
from steptop_tui.views import do
from steptop_tui.views.base import Area, View
from steptop_tui.views.charts import SMALLEST, chart_box, round_up
from steptop_tui.views.lanes import Window, lane, ruler, step_marks
from steptop_tui.views.numbers import place

_LABEL = 9
_COLUMNS_A_STEP = 30
_SHORTEST_US = 100
_SLOWEST_WIDTH = 26
_WORTH_SAYING = 0.1  # of a step
_TICK_US = 250_000


class TimelineView(View[Timeline]):
    """Lanes for the host, the device and each worker, on one clock."""

    title = "Timeline"
    slow_figures = ("times",)
    opens = "slow step"
    terms = (
        ("host", "What Python was doing. A phase here includes its waits for the device."),
        ("device", "When the device did the work of each phase; dots are idle time. Work that lies "
         "to the right of its host phase was queued, and a blocking copy waits for it."),
        ("worker", "When each worker made a batch. ? is older than what is kept."),
        ("idle", "The part of a phase's cost in which the device had no work, by the estimate."),
        ("Slowest", "The loop's slowest steps so far. Enter winds the view back to one."),
    )  # fmt: skip

    def __init__(self) -> None:
        super().__init__()
        self.place = self.cursor = Selection()
        self._length_us: float | None = None  # None: a few steps, whatever their time
        self._end_us: float | None = None  # None: the latest moment
        self._marked_us: float | None = None  # within the step that is described
        self.on(do.ZOOM, self._zoom)
        self.on(do.WHEEL, do.ZOOM)
        self.on(do.PAN, self._pan)
        self.on(do.PICK, self._pick)
        self.on(do.SELECT, self._select)
        self.on(do.ENTER, self._enter)

    def figures(self, scope: Scope) -> Timeline | None:
        return timeline(scope)

    def draw(self, figures: Timeline, area: Area) -> Block:
        width, height = area.width, area.height
        window = self._window(figures)
        step = self._described(figures, window)
        low = 9 if height < 28 else 12
        lanes = self._lanes(figures, window, step, area.sized(width, height - low))
        spare = height - low - len(lanes)
        if spare < SMALLEST[1]:
            low, spare = low + spare, 0
        below = beside(
            _step_box(step, figures, area.sized(width - _SLOWEST_WIDTH, low)),
            self._slowest_box(figures, low),
        )
        return lanes + below + (chart_box(figures.times, width, spare) if spare else [])

    def _window(self, figures: Timeline) -> Window:
        columns = self.area.width - FRAME - _LABEL
        stalled_us = figures.last_us - figures.steps[-1].end_us if figures.steps else 0
        usual_us = max(figures.usual_step_us * columns / _COLUMNS_A_STEP, 1.2 * stalled_us)
        length_us = self._length_us or round_up(max(usual_us, _SHORTEST_US))
        end_us = figures.last_us if self._end_us is None else self._end_us
        return Window(end_us - length_us, end_us, columns)

    def _described(self, figures: Timeline, window: Window) -> StepMark | None:
        inside = [
            s for s in figures.steps if s.end_us > window.start_us and s.start_us < window.end_us
        ]
        marked = [s for s in inside if s.start_us <= (self._marked_us or -1) < s.end_us]
        whole = [s for s in inside if s.end_us <= window.end_us]
        return next(reversed(marked or whole or inside), None)

    def _lanes(self, figures: Timeline, window: Window, step: StepMark | None, area: Area) -> Block:
        host, device = figures.lanes(window.start_us, window.end_us)
        main: list[tuple[str, Sequence[LanePiece]]] = [("host", host)]
        if figures.on_device:
            main.append(("~device" if figures.estimated else "device", device))
        room = area.height - 4
        thickness = min(max((room - len(figures.workers)) // (2 * len(main)), 1), 3)
        marks, pick = step_marks(figures.steps, window, step), do.PICK(0)
        rows = [[dim("step".ljust(_LABEL)), *clickable(marks, pick)]]
        for name, pieces in main:
            plain = lane(pieces, window, area.look, named=False) if thickness > 1 else []
            for y in range(thickness):
                middle = y == (thickness - 1) // 2
                cells = lane(pieces, window, area.look, named=True) if middle else plain
                label = name if middle else ""
                rows.append([text(label.ljust(_LABEL), "bold"), *clickable(cells, pick)])
            rows += [[]] if thickness > 1 else []
        count = min(len(figures.workers), room + 1 - len(rows))
        for number, pieces in enumerate(figures.workers[:count]):
            cells = lane(pieces, window, area.look, named=False)
            rows.append([dim(f"worker {number}".ljust(_LABEL)), *clickable(cells, pick)])
        rows.append([gap(_LABEL), *ruler(window)])
        hidden = len(figures.workers) - count
        names = _phases_in(window, host, device, *figures.workers[:count])
        more = [dim(f"{units.counted(hidden, 'more worker')} on a taller terminal")]
        foot = joined(legend(names, area.look), area.width - FRAME)
        corner = more if hidden else []
        return box(self.title, rows, area.width, len(rows) + 2, corner=corner, foot=foot)

    def _slowest_box(self, figures: Timeline, height: int) -> Block:
        if not figures.slowest:
            return message_box("Slowest", "", "From the second step on", _SLOWEST_WIDTH, height)
        rows = []
        for n in self.cursor.window(len(figures.slowest), height - 2):
            slow = figures.slowest[n]
            name = fit([pointer(n == self.cursor.index), text(f"step {slow.number}")], 13)
            time = fit([text(units.duration_us(slow.cost_us))], 9, right=True)
            rows.append(clickable(name + time, do.SELECT(n)))
        return box("Slowest", rows, _SLOWEST_WIDTH, height, foot_corner=self.cursor.position())

    def _zoom(self, by: int) -> None:
        """About the marked step if there is one, else about the right edge."""
        if self.shown is None:
            return
        figures, window = self.shown, self._window(self.shown)
        length_us = window.end_us - window.start_us
        longest_us = max(figures.last_us - figures.first_us, length_us)
        self._length_us = min(max(length_us * 2.0**by, _SHORTEST_US), longest_us)
        if self._end_us is not None and window.start_us < (self._marked_us or -1) < window.end_us:
            after_us = self._end_us - (self._marked_us or 0)
            self._end_us += after_us * (self._length_us / length_us - 1)

    def _pan(self, by: int) -> Action | None:
        """The state keeps only the latest steps, so beyond them the whole view moves in time."""
        if self.shown is None:
            return None
        figures, window = self.shown, self._window(self.shown)
        length_us = self._length_us = window.end_us - window.start_us
        end_us = max(window.end_us + by * length_us / 4, length_us / 4)
        self._end_us = end_us = min(end_us, figures.last_us + length_us / 2)
        if end_us - length_us < figures.first_us or end_us > figures.last_us:
            return do.SEEK_TO(int(end_us) + figures.clock_offset_us + 2 * _TICK_US)
        return do.HOLD()

    def _pick(self, along: float) -> Action | None:
        if self.shown is None:
            return None
        window = self._window(self.shown)
        self._marked_us = window.start_us + along * (window.end_us - window.start_us)
        self._end_us = window.end_us
        return do.HOLD()

    def _select(self, index: int) -> Action | None:
        self.cursor.select(index)
        return do.ENTER()

    def _enter(self) -> Action | None:
        if self.shown is None or self.cursor.index >= len(self.shown.slowest):
            return None
        figures = self.shown
        slow = figures.slowest[self.cursor.index]
        self._length_us = round_up(slow.cost_us + 2 * figures.usual_step_us)
        self._marked_us = slow.start_us + slow.cost_us / 2
        self._end_us = self._marked_us + self._length_us / 2
        if self.area.run.position == 0 and figures.usual_step_us * KEPT_STRETCHES < 4 * _TICK_US:
            return do.SEEK_STEP(slow.overall + 2)  # a tick holds more steps than are kept
        later_us = int(2 * figures.usual_step_us) + _TICK_US
        return do.SEEK_TO(slow.seen_us + later_us)

    def follow(self) -> None:
        """Follows the latest moment again."""
        self._end_us = self._marked_us = None


def _phases_in(window: Window, *lanes: Sequence[LanePiece]) -> list[str]:
    """Those that are large enough to be seen."""
    totals: dict[str, float] = {}
    for pieces in lanes:
        for start_us, end_us, phase in pieces:
            if end_us > window.start_us and start_us < window.end_us:
                cells = window.column(end_us) - window.column(start_us)
                totals[phase] = totals.get(phase, 0) + cells
    return in_order(name for name, cells in totals.items() if cells >= 0.5)


def _step_box(step: StepMark | None, figures: Timeline, area: Area) -> Block:
    if step is None:
        return message_box(
            "Step", "", "No step lies in this stretch of time.", area.width, area.height
        )
    spans, cost_us = figures.spans_of(step), step_cost_us(step.stretch)
    on_device, mark = figures.on_device, "~" if figures.estimated else ""
    columns = [Column("", 15, False), Column("cost", 8)]
    columns += [Column("host", 8), Column("idle", 8)] if on_device else []
    room = area.width - FRAME - table_width(columns) - 2
    has_lines = room >= 10 and any(span.where for span in spans)
    length = (room - 26 if room >= 36 else 0) if has_lines else room * (room >= 10)
    columns += [Column("line", 24 if length else room, False)] if has_lines else []
    columns += [Column("share", length, False)] if length else []
    table = RowTable(columns, area.width - FRAME)
    rows = [table.row(table.headings())]
    largest = sorted(spans, key=lambda span: -max(span.cost_us, span.host_us))
    for span in (span for span in spans if span in largest[: area.height - 3]):
        cells: list[str | Row] = [chip(span.phase, area.look)]
        cells.append(mark + units.duration_us(span.cost_us))
        share = bar(span.phase, span.cost_us / max(cost_us, 1), length, area.look)
        idle = units.duration_us(span.idle_us)
        if on_device:
            cells += [units.duration_us(span.host_us), f"~{idle}" if span.idle_us else idle]
        cells += [[dim(place(span.where, min(room, 24)))]] if has_lines else []
        rows.append(table.row([*cells, share]))
    title = [text(f"Step {step.number}", "bold"), dim(f" {step.loop}")]
    corner = [text(mark + units.duration_us(cost_us), "bold")]
    foot = [text(why, "accent")] if on_device and (why := _reading(spans, cost_us)) else []
    return box(title, rows, area.width, area.height, corner=corner, foot=foot)


def _reading(spans: list[TimedSpan], cost_us: int) -> str | None:
    """What the lanes show of this step, in words."""
    idle = max(spans, key=lambda span: span.idle_us, default=None)
    wait = max(spans, key=lambda span: span.host_us - span.cost_us, default=None)
    if idle and idle.idle_us > _WORTH_SAYING * cost_us:
        return f"the device sat idle {units.duration_us(idle.idle_us)} during {idle.phase}"
    if wait and (wait_us := wait.host_us - wait.cost_us) > _WORTH_SAYING * cost_us:
        how = "waited {} for" if wait.phase == phases.TRANSFER else "overlapped {} of"
        return f"{wait.phase} {how.format(units.duration_us(wait_us))} earlier device work"
    return None
