"""A loss that is no number any more."""

from __future__ import annotations

import os
from collections.abc import Iterator

from steptop.diagnosis.finding import Finding
from steptop.diagnosis.rules.base import rule
from steptop.diagnosis.rules.context import RuleContext
from steptop.model.course import Save
from steptop.protocol.entries import NotFinite

SHOWN_INDICES = 8


@rule("not-finite", per="job")
def not_finite(case: RuleContext) -> Iterator[Finding]:
    """The loss is NaN or infinite. The finding gives the first such step, the indices of its batch
    in the loader's dataset, and the last checkpoint that was saved before it and has not been
    overwritten. With several ranks it names the one that had it first.

    Under a `GradScaler` such a step is skipped and harms nothing, so it takes more than ten in a
    row. The alarm clears after twenty finite losses in a row.
    """
    bad = [(peer, peer.rank.not_finite) for peer in case.peers if peer.rank.not_finite]
    if not bad:
        return
    case, first = min(bad, key=lambda pair: (pair[1].recovered, pair[1].step or 0))
    what, loop = "NaN" if first.nan else "infinite", case.rank.loops.get(first.loop)
    at = f" at step {first.step:,}" if first.step else ""
    on = f" on rank {case.number}" if len(case.peers) > 1 else ""
    then = ", and has been finite again since" if first.recovered else ""
    save, checkpoint = _checkpoint(case, first)
    yield case.finding(
        f"The loss became {what}{at}{on}{then}.",
        "Look at that batch's inputs and labels. If they are sound, look for a division, log or "
        "square root of zero, an overflow in float16, or a learning rate that is too high.",
        detail="" if first.recovered else checkpoint,
        cause=_cause(first),
        severity="warning" if first.recovered else "critical",
        site=first.site or (loop.site if loop else 0),
        subject="the loss",
        resolved=first.recovered,
        evidence={
            "step": first.step,
            "indices": first.indices,
            "checkpoint": _place(save) if save else None,
            "checkpoint_step": save.step if save else None,
        },
    )


def _cause(first: NotFinite) -> str:
    skipped = "The scaler has skipped every update since. " if first.scaled else ""
    if not first.indices:
        return f"{skipped}The samples of that batch are not known."
    listed = ", ".join(map(str, first.indices[:SHOWN_INDICES]))
    hidden = len(first.indices) - SHOWN_INDICES
    more = f" and {hidden:,} more" if hidden > 0 else ""
    return f"{skipped}That batch's samples, by their index in the dataset: {listed}{more}."


def _checkpoint(case: RuleContext, first: NotFinite) -> tuple[Save | None, str]:
    """Often only one rank saves."""
    saves = [
        save for peer in case.peers for save in peer.rank.saves if save.step < (first.step or 0)
    ]
    saves.sort(key=lambda save: save.step)
    if not saves:
        return None, "No checkpoint was seen before it."
    intact = next((save for save in reversed(saves) if not save.overwritten), None)
    if intact is None:
        last = saves[-1]
        return None, f"The checkpoint of step {last.step:,}, {_place(last)}, has been overwritten."
    which = "last checkpoint before it" if intact is saves[-1] else "last one not overwritten since"
    return intact, f"The {which} is {_place(intact)}, of step {intact.step:,}."


def _place(save: Save) -> str:
    """The folder, if the files have one of their own."""
    folders = {os.path.dirname(path) for path in save.paths}
    return folders.pop() if len(save.paths) > 2 and len(folders) == 1 else ", ".join(save.paths[:3])
