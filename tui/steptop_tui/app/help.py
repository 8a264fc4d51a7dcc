"""What the figures of one view mean, and the keys that work in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from steptop_tui.app.keys import Key
from steptop_tui.drawing.boxes import FRAME, box
from steptop_tui.drawing.layout import beside, wrapped
from steptop_tui.drawing.lists import Scroll
from steptop_tui.drawing.rows import Block, Row, clickable, text
from steptop_tui.figures.scope import Scope
from steptop_tui.views import do
from steptop_tui.views.base import Area, View

_KEYS_WIDTH = 58
_EVERYWHERE = (
    ("-", "An unknown figure. It is never shown as zero."),
    ("left", "For the whole run where a framework, a scheduler or a tqdm bar around the epochs "
     "gives a total. Otherwise it is this epoch's."),
    ("behind", "How old the figures of a live run are."),
    ("scrubber", "The whole run: ● is the moment shown, ┼ begins an epoch, and ! a finding. Click "
     "it to go there."),
)  # fmt: skip


class HelpView(View[None]):
    """The keys that work in a view, and its terms."""

    title = "Help"

    def __init__(self, about: View[Any], keys: Sequence[Key]) -> None:
        super().__init__()
        self._about, self._keys = about, [key for key in keys if key.words]
        self._terms_shown = False  # where there is no room for both
        self.on(do.FOCUS, self._turn)

    def figures(self, scope: Scope) -> None:
        return None

    def draw(self, figures: None, area: Area) -> Block:
        width, height = area.width, area.height
        title, wide = f"What {self._about.title} shows", width >= 2 * _KEYS_WIDTH
        side = _KEYS_WIDTH if wide else width
        terms, keys = self._terms(width - side if wide else width), self._key_rows(side)
        if not wide:
            rows, other = (terms, "the keys") if self._terms_shown else (keys, "what it all means")
            shown = [rows[n] for n in self.place.window(len(rows), height - 2)]
            corner = clickable([text("tab ", "accent bold"), text(other)], do.FOCUS())
            title = title if self._terms_shown else "Keys"
            return box(
                title, shown, width, height, corner=corner, foot_corner=self.place.position()
            )
        first = self.place.window(max(len(terms), len(keys)), height - 2).start
        terms, keys = (rows[min(first, max(len(rows) + 2 - height, 0)) :] for rows in (terms, keys))
        return beside(
            box("Keys", keys, side, height),
            box(title, terms, width - side, height, foot_corner=self.place.position()),
        )

    def _turn(self) -> None:
        self._terms_shown, self.place = not self._terms_shown, Scroll()

    def draw_without_figures(self, area: Area) -> Block:
        return self.draw(None, area)

    def _terms(self, width: int) -> list[Row]:
        return [
            row
            for term, meaning in (*self._about.terms, *_EVERYWHERE)
            for row in _entry(term, meaning, min(width, 110))
        ]

    def _key_rows(self, width: int) -> list[Row]:
        keys = [key for key in self._keys if key.action.verb is not do.SHOW]
        entries = [(" ".join(key.names), key.words) for key in keys]
        entries.insert(0, (f"1 to {len(self._keys) - len(keys)}", "Choose a view"))
        return [row for names, words in entries for row in _entry(names, words, width)]


def _entry(term: str, meaning: str, width: int) -> list[Row]:
    return wrapped(meaning, width - FRAME, lead=[text(term.ljust(14), "accent bold")])
