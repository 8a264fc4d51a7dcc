"""One row for each epoch of a loop, and what fills the pause between epochs."""

from __future__ import annotations

from steptop import units
from steptop.protocol import phases
from steptop_tui.drawing.action import Action
from steptop_tui.drawing.bars import bar, legend, stacked_bar
from steptop_tui.drawing.boxes import FRAME, box, message_box, pointer
from steptop_tui.drawing.layout import beside, joined, shares
from steptop_tui.drawing.lists import Order, Selection
from steptop_tui.drawing.rows import Block, Row, Styled, dim, gap, text
from steptop_tui.drawing.table import Cells, Column, RowTable
from steptop_tui.figures.epochs import PAUSE_PARTS, STEPS, Epoch, Epochs, epochs
from steptop_tui.figures.run import Summary
from steptop_tui.figures.scope import Scope
from steptop_tui.figures.step import Parts
from steptop_tui.views import do
from steptop_tui.views.base import Area, View
from steptop_tui.views.charts import SMALLEST, history_box
from steptop_tui.views.numbers import place

_COLUMNS = (
    Column("epoch", 6), Column("startup", 8), Column("batches", 7), Column("per batch", 9),
    Column("teardown", 8), Column("total", 11), Column("pause after", 11),
    Column("samples/s", 9), Column("workers", 7), Column("size", 5),
)  # fmt: skip
_SHORTEST_BAR = 12
_PAUSES_HEIGHT = len(PAUSE_PARTS) + 2


class EpochsView(View[Epochs]):
    """One row for each epoch, and the pause after it by cause."""

    title = "Epochs"
    slow_figures = ("history",)
    empty = "Each epoch of a DataLoader gets a row here."
    opens = "go there"
    terms = (
        ("epoch", "One run through the loader, however it ends. Enter winds back to its end."),
        ("startup", "Starting the workers, up to their first batch."),
        ("per batch", "The loop's mean time for one. size is the loader's batch size."),
        ("teardown", "Waiting for the workers to exit. In the running epoch it is to come."),
        ("total", "The epoch's own time, without loops nested in it. samples/s is over this time."),
        ("pause after", "From its last step to the next epoch's first: its teardown, evaluation, "
         "checkpoints, your own code (other), and the next start-up."),
    )  # fmt: skip

    def __init__(self) -> None:
        super().__init__()
        self.place = self.cursor = Selection(follow=True)
        self.order = Order[Epoch](
            {
                "epoch": lambda epoch: epoch.number,
                "total": lambda epoch: epoch.total_us,
                "pause after": lambda epoch: _total(epoch.pause),
                "per batch": lambda epoch: epoch.step_us,
            }
        )
        self.on(do.SORT, self._sort)
        self.on(do.SELECT, self.cursor.select)
        self.on(do.ENTER, self._enter)

    def figures(self, scope: Scope) -> Epochs | None:
        return epochs(scope)

    def draw(self, figures: Epochs, area: Area) -> Block:
        paused = bool(figures.inside_us) or any(_total(epoch.pause) for epoch in figures.epochs)
        width, room = area.width, area.height - _PAUSES_HEIGHT * paused
        low = max(len(figures.epochs) + 3, 6)
        low = min(low, room * 2 // 3) if room >= 24 else low if room - low >= SMALLEST[1] else room
        table = self._table(figures, area.sized(width, low))
        chosen = self._chosen()
        if self.cursor.at_end:  # the pause after the latest epoch is still to come
            chosen = next((epoch for epoch in reversed(figures.epochs) if epoch.pause), chosen)
        left, right = (area.sized(part, _PAUSES_HEIGHT) for part in shares(width, 2))
        after = f"Pause after epoch {chosen.number}" if chosen else "Pause"
        pauses = beside(
            _pause_box(after, chosen.pause if chosen else (), left),
            _pause_box("All pauses", figures.paused, right, figures.inside_us),
        )
        return [
            *table,
            *(pauses if paused else []),
            *(history_box(figures.history, width, room - low, area.look) if low < room else []),
        ]

    def _table(self, figures: Epochs, area: Area) -> Block:
        inner = area.width - FRAME
        table = RowTable(_COLUMNS, inner)
        length = table.spare - 2
        foot: Row = []
        if length >= _SHORTEST_BAR:
            table.columns.append(Column("", length, False))
            foot = joined(legend((STEPS, *PAUSE_PARTS), area.look), inner - 24)
        members = self.order.of(figures.epochs)
        longest = max((_total(epoch.parts) for epoch in members), default=0)

        def cells(n: int) -> Cells:
            figures = _cells(members[n], n == self.cursor.index, area.run)
            if not foot:
                return figures
            parts = stacked_bar(members[n].parts, longest, length, area.look)
            return [*figures[: len(table.columns) - 1], parts]

        shown = self.cursor.window(len(members), area.height - 3)
        rows = table.rows(shown, cells, do.SELECT, (self.order.name, do.SORT()))
        title = [text("Epochs", "bold"), gap(), dim(figures.loop)]
        corner = [dim(place(figures.where))] if figures.where else []
        position = self.cursor.position()
        return box(
            title, rows, area.width, area.height, corner=corner, foot=foot, foot_corner=position
        )

    def _sort(self) -> None:
        self.order.advance()
        self.cursor.select(self.cursor.count - 1 if self.order.name == "epoch" else 0)

    def _chosen(self) -> Epoch | None:
        members = self.order.of(self.shown.epochs if self.shown else ())
        return members[self.cursor.index] if members else None

    def _enter(self) -> Action | None:
        return do.SEEK_TO(chosen.seen_us) if (chosen := self._chosen()) else None


def _total(parts: Parts) -> float:
    return sum(amount for _, amount in parts)


def _teardown(epoch: Epoch, run: Summary) -> str | Styled:
    if not epoch.running:
        return units.duration_us(epoch.teardown_us)
    if run.long_phase and run.long_phase.phase == phases.TEARDOWN:
        return text(units.duration(run.long_phase.seconds), "warning")
    return dim("to come")


def _cells(epoch: Epoch, selected: bool, run: Summary) -> Cells:
    return [
        [pointer(selected), text(f"{epoch.number:>5}", "bold" if selected else "")],
        units.duration_us(epoch.startup_us),
        units.number(epoch.steps),
        units.duration_us(epoch.step_us),
        _teardown(epoch, run),
        units.duration_us(epoch.total_us),
        units.duration_us(_total(epoch.pause) if epoch.pause else None),
        units.about(units.number(epoch.samples_per_s), epoch.samples_inferred),
        units.number(epoch.workers),
        units.number(epoch.batch_size),
    ]


def _pause_box(title: str, pause: Parts, area: Area, inside_us: int = 0) -> Block:
    if not pause:
        detail = "No epoch followed." if area.run.status else "Known when the next epoch begins."
        return message_box(title, "", detail, area.width, area.height)
    total_us, length = _total(pause), area.width - FRAME - 24
    columns = (Column("", 10, False), Column("", length, False), Column("", 10))
    table = RowTable(columns, area.width - FRAME)
    rows = [
        table.row([part, bar(part, us / (total_us or 1), length, area.look), units.duration_us(us)])
        for part, us in pause
    ]
    corner = [text(units.duration_us(total_us))]
    foot = [dim(f"{units.duration_us(inside_us)} of it inside epochs")] if inside_us else []
    return box(title, rows, area.width, area.height, corner=corner, foot=foot)
