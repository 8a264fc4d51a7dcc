"""The lanes of a timeline, and its ruler."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from steptop import units
from steptop.sanitize import plain
from steptop_tui.drawing.layout import fit, spread
from steptop_tui.drawing.rows import Row, Styled, dim, gap, runs
from steptop_tui.drawing.theme import Theme
from steptop_tui.figures.timeline import LanePiece, StepMark


class Window(NamedTuple):
    """A stretch of time, and the columns that show it."""

    start_us: float
    end_us: float
    columns: int

    def column(self, at_us: float) -> float:
        share = (at_us - self.start_us) / (self.end_us - self.start_us)
        return min(max(share, 0), 1) * self.columns


def lane(pieces: Sequence[LanePiece], window: Window, look: Theme, named: bool) -> Row:
    """Each cell shows a phase that lies in it, or a dot for time in which there is none."""
    row: Row = []
    for phase, cells in itertools.groupby(_leading_phases(pieces, window)):
        length = len(list(cells))
        if phase is None:
            row.append(Styled("·" * length, "border"))
            continue
        fill, style = look.fill(phase)
        name = plain(phase) if named else ""
        if name and (rest := length - cell_len(name) - 1) > 0:
            row += [
                Styled(fill, style),
                Styled(name, look.lettering(phase)),
                Styled(fill * rest, style),
            ]
        else:
            row.append(Styled(fill * length, style))
    return row


def _leading_phases(pieces: Sequence[LanePiece], window: Window) -> Iterable[str | None]:
    """Phases narrower than a cell take turns by their shares, so that none of them vanishes."""
    cover: list[dict[str | None, float]] = [{} for _ in range(window.columns + 1)]
    for start_us, end_us, phase in pieces:
        if end_us <= window.start_us or start_us >= window.end_us:
            continue
        start, end = window.column(start_us), window.column(end_us)
        for x in range(int(start), int(end) + 1):
            cover[x][phase] = cover[x].get(phase, 0) + min(end, x + 1) - max(start, x)
    owed: dict[str | None, float] = {}
    for cell in cover[:-1]:
        cell[None] = 1 - sum(cell.values())
        present = [name for name, share in cell.items() if share > 1e-3]
        for name in present:
            owed[name] = owed.get(name, 0) + cell[name]
        chosen = max(present, key=owed.__getitem__)
        owed[chosen] = max(owed[chosen] - 1, -0.5)
        yield chosen


def step_marks(steps: Sequence[StepMark], window: Window, chosen: StepMark | None) -> Row:
    """Where each step begins, with its number where that has room."""
    cells = [(" ", "")] * window.columns
    free = 0
    chosen_x = round(window.column(chosen.start_us)) if chosen else -1
    for step in steps:
        x = round(window.column(step.start_us))
        kind = step.loop.partition(" ")[0]  # another loop's numbers must not pass for training's
        label = f"│{step.number}" if kind == "train" else f"│{kind} {step.number}"
        begins_here = window.start_us <= step.start_us and x + len(label) <= window.columns
        if step is chosen:
            length = round(window.column(step.end_us)) - x
            label = label if x + len(label) <= window.columns else "│"  # 250 must not read as 2
            label = label.ljust(length, "─")[: window.columns - x]
            cells[x : x + len(label)] = [(character, "accent bold") for character in label]
        elif begins_here and x >= free and not x <= chosen_x < x + len(label):
            cells[x : x + len(label)] = [(character, "dim") for character in label]
        else:
            continue
        free = x + len(label) + (-1 if step is chosen else 1)
    return runs(cells)


def ruler(window: Window) -> Row:
    """The run's clock at both ends, and the time between them."""
    length = f" {units.duration_us(window.end_us - window.start_us)} "
    start, end = _moment(window.start_us), _moment(window.end_us)
    line = f"←{length.center(window.columns - len(start) - len(end) - 4, '─')}→"
    return fit(spread([dim(start), gap(), dim(line)], [dim(end)], window.columns), window.columns)


def _moment(at_us: float) -> str:
    at_us = max(at_us, 0)
    return f"{units.clock(at_us / 1e6)}.{int(at_us / 1000) % 1000:03}"
