"""What the script has printed."""

from __future__ import annotations

from collections.abc import Sequence

from rich.cells import cell_len, chop_cells

from steptop.analysis import units
from steptop.analysis.snapshot.output import Output, output
from steptop.analysis.snapshot.scope import Scope
from steptop.analysis.state import JobState
from steptop_tui.screens.base import Area, View
from steptop_tui.widgets.boxes import FRAME, box, message_box
from steptop_tui.widgets.lists import Scroll
from steptop_tui.widgets.rows import Action, Block, dim, text


class OutputView(View[Output]):
    title = "Output"
    empty = "The script's output appears here."
    terms = (
        ("Output", "The latest of what the script wrote to standard output and error. A progress "
         "bar stays on its line. The view follows new lines until you scroll up."),
    )  # fmt: skip

    def __init__(self) -> None:
        self.place = Scroll(follow=True)
        self.wanted = ""

    def gather(self, hosts: Sequence[JobState], scope: Scope | None) -> Output | None:
        """A script prints long before it trains."""
        return output(hosts[0]) if hosts and not scope else super().gather(hosts, scope)

    def figures(self, scope: Scope) -> Output:
        return output(scope.job)

    def draw(self, figures: Output, area: Area) -> Block:
        width, height, inner = area.width, area.height, area.width - FRAME
        if not figures.captured:
            detail = "A headless job, or one that calls steptop.watch(), keeps its own streams."
            return message_box(
                self.title, "This job's output is not captured", detail, width, height
            )
        wanted = self.wanted.casefold()
        lines = [
            piece
            for line in figures.lines
            if wanted in line.casefold()
            for piece in (chop_cells(line, inner) if cell_len(line) > inner else [line])
        ]
        title = f'Output with "{self.wanted}"' if wanted else self.title
        if not lines:
            headline = "No line matches" if wanted else "The script has printed nothing"
            return message_box(
                title, headline, "Esc shows all lines." * bool(wanted), width, height
            )
        rows = [[text(lines[n])] for n in self.place.window(len(lines), height - 2)]
        skipped = [dim(f"{units.size(figures.skipped)} came too fast to keep")]
        foot = skipped if figures.skipped else []
        return box(title, rows, width, height, foot=foot, foot_corner=self.place.position())

    def do_wheel(self, by: int) -> None:
        self.do_move(3 * by)

    def do_filter(self, wanted: str) -> None:
        self.wanted, self.place = wanted, Scroll(follow=True)

    def do_back(self) -> Action | None:
        if not self.wanted:
            return ("view", 0)
        self.do_filter("")
        return None

    def follow(self) -> None:
        self.place.at_end = True
