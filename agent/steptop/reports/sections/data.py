"""One loop's data: where a batch's time goes, and what a batch holds."""

from __future__ import annotations

from collections.abc import Iterator

from steptop.protocol import data_kinds, phases
from steptop.reports.document import Block, Table
from steptop.reports.schema import DataPartReport, FeederReport, LoopReport, RankReport, cost_s
from steptop.reports.sections.loop import NOTABLE_SHARE
from steptop.units import counted, duration, number, share, short_place

LONGEST_NAME = 36
SHOWN_PARTS = 5
SHOWN_TENSORS = 4
SMALLEST_PART = 0.02


def parts(rank: RankReport, loop: LoopReport) -> Iterator[Block]:
    """Only where the loop waits for its data."""
    if cost_s(loop, phases.DATA) < NOTABLE_SHARE * loop.wall_s:
        return
    loaders: list[LoopReport | FeederReport] = [loop, *loop.other_loaders]
    for loader in loaders:
        rows = [
            [
                *(_name(part), "~" + share(part.share), "~" + duration(part.per_batch_s)),
                *(share(part.waiting), short_place(part.where)),
            ]
            for part in loader.data_parts[:SHOWN_PARTS]
            if part.share >= SMALLEST_PART
        ]
        title = f"data: {loader.dataset}" if loop.other_loaders else "part of data"
        if rows:
            yield Table([title, "share", "a batch", "waiting", "line"], rows, (0, 4))


def _name(part: DataPartReport) -> str:
    """A line is known by its code."""
    name = part.text if part.kind == data_kinds.LINE and part.text else part.name
    return name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 3] + "..."


def batch(rank: RankReport, loop: LoopReport) -> Iterator[Block]:
    if loop.main and loop.batch:
        shown = [
            f"{each.name} " * (bool(each.name) and not each.name.isdigit())
            + f"{each.dtype} {each.shape}"
            + f" on {each.device}" * (each.device != "cpu")
            for each in loop.batch[:SHOWN_TENSORS]
        ]
        more = " and more" if len(loop.batch) > SHOWN_TENSORS else ""
        yield f"A batch holds {', '.join(shown)}{more}."
    if loop.tokens:
        padding = f", without the {share(loop.padding)} that is padding" if loop.padding else ""
        rate = f"{number(loop.tokens_per_s)} a second"
        yield f"About {counted(loop.tokens, 'token')}, {rate}{padding}."
