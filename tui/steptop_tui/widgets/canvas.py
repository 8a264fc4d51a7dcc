"""The one Textual widget: it shows rows, and repaints only those that changed."""

from __future__ import annotations

from rich.cells import cell_len
from rich.segment import Segment
from textual import events
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from steptop_tui.widgets.look import Look
from steptop_tui.widgets.rows import Action, Block, Row, width_of


class Canvas(Widget, can_focus=True):
    ALLOW_SELECT = False

    class Pressed(Message):
        """A key, or a turn of the wheel as ``wheel_up`` or ``wheel_down``."""

        def __init__(self, key: str) -> None:
            super().__init__()
            self.key = key

    class Clicked(Message):
        def __init__(self, action: Action, along: float) -> None:
            super().__init__()
            self.action = action
            self.along = along  # where, among the row's cells with this action, from 0 to 1

    class Resized(Message):
        pass

    def __init__(self, look: Look) -> None:
        super().__init__()
        self.look = look
        self.rows: Block = []

    def show(self, rows: Block) -> None:
        old, self.rows = self.rows, rows
        if len(old) != len(rows):
            self.refresh()
            return
        pairs = enumerate(zip(old, rows, strict=True))
        if changes := [self._change(y, was, now) for y, (was, now) in pairs if was != now]:
            self.refresh(*changes)

    def _change(self, y: int, was: Row, now: Row) -> Region:
        """Textual writes a row from its left edge, so only an unchanged end can be spared."""
        most = min(len(was), len(now))
        same = next((n for n in range(most) if was[-1 - n] != now[-1 - n]), most)
        return Region(0, y, self.size.width - width_of(now[len(now) - same :]), 1)

    def render_line(self, y: int) -> Strip:
        style, characters = self.look.style, self.look.characters
        row = self.rows[y] if y < len(self.rows) else []
        segments = [Segment(characters(span.text), style(span.style)) for span in row if span.text]
        return Strip(segments).adjust_cell_length(self.size.width, style(""))

    def on_key(self, event: events.Key) -> None:
        event.stop()
        event.prevent_default()
        printable = event.is_printable and event.key != "space"
        self.post_message(self.Pressed((printable and event.character) or event.key))

    def on_mouse_scroll_up(self) -> None:
        self.post_message(self.Pressed("wheel_up"))

    def on_mouse_scroll_down(self) -> None:
        self.post_message(self.Pressed("wheel_down"))

    def on_click(self, event: events.Click) -> None:
        row = self.rows[event.y] if 0 <= event.y < len(self.rows) else []
        cells = [span.action for span in row for _ in range(cell_len(span.text))]
        if 0 <= event.x < len(cells) and (action := cells[event.x]):
            along = (event.x - cells.index(action)) / max(cells.count(action) - 1, 1)
            self.post_message(self.Clicked(action, along))

    def on_resize(self) -> None:
        self.post_message(self.Resized())
