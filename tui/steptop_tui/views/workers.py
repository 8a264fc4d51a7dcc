"""The DataLoader's workers: what each is doing, and whether they keep up."""

from __future__ import annotations

from steptop import units
from steptop_tui.drawing.bars import meter
from steptop_tui.drawing.boxes import FRAME, box, facts, pointer
from steptop_tui.drawing.layout import beside, fit, flowed, joined, shares, spread
from steptop_tui.drawing.lists import Order
from steptop_tui.drawing.rows import Block, Row, Styled, clickable, dim, gap, text
from steptop_tui.drawing.table import Column, RowTable
from steptop_tui.figures.scope import Scope
from steptop_tui.figures.workers import LoaderFigures, Pool, WorkerFigures, workers
from steptop_tui.views import do
from steptop_tui.views.base import Area, View
from steptop_tui.views.charts import SMALLEST, chart_grid, grid_room
from steptop_tui.views.numbers import value

_STYLES = {"fetching": "orange", "collating": "orange", "starting": "accent", "died": "critical"}
_COLUMNS = (
    Column("id", 2), Column("state", 17, False), Column("for", 7), Column("batches", 7),
    Column("per batch", 9), Column("on cpu", 6), Column("cpu", 4), Column("memory", 9),
    Column("slowest", 9), Column("sample", 9), Column("pid", 7),
)  # fmt: skip
_SUMMARY_HEIGHT = 6


class WorkersView(View[LoaderFigures]):
    """What each DataLoader worker is doing, and whether they keep up."""

    title = "Workers"
    slow_figures = ("charts",)
    empty = "Workers appear here when a loop over a DataLoader begins."
    terms = (
        ("awaited", "The loop waits for this worker's batch right now."),
        ("for", "How long the worker has been in its state."),
        ("per batch", "Its mean time to make a batch, over the run. slowest is its longest."),
        ("on cpu", "The share of that time spent computing. The rest is I/O or waits for a core."),
        ("cpu", "Cores that it keeps busy now."),
        ("memory", "Its private memory; with *, its resident memory, which counts shared pages."),
        ("sample", "The index of the sample in its hands."),
        ("supply", "Batches a second that the workers could make if they never rested. In order, "
         "they go at the slowest one's pace."),
        ("demand", "Batches a second that the loop would take if it never waited for data."),
        ("wait", "The cost of the data phase, each step."),
        ("ready", "Batches that wait in the queue, out of those it can hold."),
        ("slow indices", "Samples that stood out in their batch, with their longest time."),
    )  # fmt: skip

    def __init__(self) -> None:
        super().__init__()
        self.order = Order[WorkerFigures](
            {
                "id": lambda worker: worker.id,
                "per batch": lambda worker: worker.batch_us,
                "cpu": lambda worker: worker.cpu,
                "memory": lambda worker: worker.memory,
            }
        )
        self.on(do.SORT, self.order.advance)

    def figures(self, scope: Scope) -> LoaderFigures | None:
        return workers(scope)

    def draw(self, figures: LoaderFigures, area: Area) -> Block:
        width, room = area.width, area.height - _SUMMARY_HEIGHT
        low = len(figures.pool.workers) + 3
        if not figures.charts or room - low < SMALLEST[1]:
            low = room
        charts = figures.charts
        if len(charts) > grid_room(width, room - low):  # then the slowest workers' are shown
            charts = tuple(sorted(charts, key=lambda chart: -sum(filter(None, chart.values))))
        left, right = shares(width, 2)
        return [
            *self._table(figures.pool, width, low),
            *beside(_loader_box(figures, left), _pace_box(figures, right)),
            *(chart_grid(charts, width, room - low) if low < room else []),
        ]

    def _table(self, pool: Pool, width: int, height: int) -> Block:
        title = [text("Workers", "bold"), gap(), dim(pool.loop)]
        if not pool.workers:
            return box(title, [[text(_why_none(pool))]], width, height)
        members, table = self.order.of(pool.workers), RowTable(_COLUMNS, width - FRAME)
        shown = self.place.window(len(members), height - 3)
        rows = table.rows(shown, lambda n: _cells(members[n]), sort=(self.order.name, do.SORT()))
        return box(title, rows, width, height, foot_corner=self.place.position())


def pool_line(pool: Pool, selected: bool, width: int) -> Row:
    """All workers on one row: each by itself where they fit, else counted by state."""
    lead = [gap(), pointer(selected), text("Workers", "bold"), gap(2)]
    ready = [] if pool.ready is None else [dim("ready "), text(_ready(pool)), gap(2)]
    room = width - 26
    parts = [[dim(f"#{worker.id} "), *fit([_state(worker, False)], 9)] for worker in pool.workers]
    if len(flowed(parts, room)) > 1:
        states = sorted(_state(worker, False) for worker in pool.workers)
        parts = [[text(f"{states.count(state)}× "), state] for state in dict.fromkeys(states)]
    return clickable(spread([*lead, *joined(parts, room)], ready, width), do.SHOW(WorkersView))


def _why_none(pool: Pool) -> str:
    if pool.in_trace:
        return "A trace does not show them; steptop run does."
    if pool.loader is None:
        return "This loop reads no DataLoader."
    return "With num_workers=0, the loop makes each batch itself."


def _ready(pool: Pool) -> str:
    return units.DASH if pool.ready is None else f"{pool.ready}/{units.number(pool.capacity)}"


def _state(worker: WorkerFigures, full: bool) -> Styled:
    if worker.death:
        return text(f"died {worker.death}" if full else "died", "critical bold")
    if worker.awaited:
        return text(f"{worker.activity} awaited" if full else "awaited", "warning bold")
    return text(worker.activity, _STYLES.get(worker.activity, "dim"))


def _cells(worker: WorkerFigures) -> list[str | Styled]:
    star = "*" if worker.memory and not worker.private else ""
    return [
        str(worker.id),
        _state(worker, True),
        units.clock(worker.for_s) if (worker.for_s or 0) >= 100 else units.duration(worker.for_s),
        units.number(worker.batches),
        units.duration_us(worker.batch_us),
        units.share(worker.on_cpu),
        value(worker.cpu, "cores"),
        star + units.size(worker.memory),
        units.duration_us(worker.slowest_us),
        units.number(worker.index),
        str(worker.pid or units.DASH),
    ]


def _loader_box(figures: LoaderFigures, width: int) -> Block:
    pool, loader = figures.pool, figures.pool.loader
    title = [text("Loader", "bold"), gap(), dim(pool.dataset or "")]
    if loader is None:
        why = "A trace does not hold its settings." if pool.in_trace else "No DataLoader was seen."
        return box(title, [[dim(why)]], width, _SUMMARY_HEIGHT)
    settings: dict[str, object] = {
        "batch_size": loader.batch_size,
        "num_workers": loader.num_workers,
        "persistent_workers": loader.persistent_workers,
        "prefetch_factor": loader.prefetch_factor,
        "pin_memory": loader.pin_memory,
    }
    if not loader.num_workers:  # these two then mean nothing
        del settings["persistent_workers"], settings["prefetch_factor"]
    parts = [[dim(f"{name}="), text(setting)] for name, setting in settings.items()]
    parts += [[text(loader.start_method)]] if loader.start_method else []
    parts += [] if loader.in_order else [[dim("in_order="), text(False)]]
    slow = [[text(f"{n} ({units.duration_us(us)})")] for n, _, us in figures.slow_samples]
    foot = [dim("slow indices "), *joined(slow, width - 18)] if slow else []
    return box(title, flowed(parts, width - FRAME), width, _SUMMARY_HEIGHT, foot=foot)


def _pace_box(figures: LoaderFigures, width: int) -> Block:
    pool, inner = figures.pool, width - FRAME - 8
    most = max(figures.supply_per_s or 0, figures.demand_per_s or 0)

    def metered(words: str, share: float | None) -> Row:
        return spread([text(words)], [] if share is None else meter(share, inner - 17), inner)

    def rate(per_s: float | None) -> Row:
        if not per_s:
            return [text(units.DASH)]
        return metered(f"{units.number(per_s)} batches/s", per_s / most)

    fullness = pool.ready / pool.capacity if pool.ready is not None and pool.capacity else None
    pairs = [
        ("supply", rate(figures.supply_per_s)),
        ("demand", rate(figures.demand_per_s)),
        ("ready", metered(_ready(pool), fullness)),
        ("wait", [text(units.duration_us(figures.wait_us)), dim(" a step, whole run")]),
    ]
    foot = [dim(f"collating takes {units.share(figures.collate_share)} of a batch")]
    return box(
        "Pace", facts(pairs, 8), width, _SUMMARY_HEIGHT, foot=foot if figures.collate_share else []
    )
