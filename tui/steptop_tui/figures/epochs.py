"""A loop's passes, and the pauses between them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from steptop.model.metrics import passes_of, per_second
from steptop.model.steps import EVALUATION, interruptions_us
from steptop.protocol import phases
from steptop_tui.figures.charts import Trends, history
from steptop_tui.figures.scope import Scope, loop_name
from steptop_tui.figures.step import Parts

STEPS = "steps"
PAUSE_PARTS = (phases.TEARDOWN, EVALUATION, phases.CHECKPOINT, phases.OTHER, phases.STARTUP)


@dataclass(frozen=True)
class Epoch:
    """One iteration over a loader, and the pause after it."""

    number: int
    workers: int | None
    batch_size: int | None
    startup_us: int
    steps: int
    step_us: float | None
    teardown_us: int | None  # None while it runs
    total_us: int
    samples_per_s: float | None
    samples_inferred: bool
    running: bool
    seen_us: int  # when it ended, or else began, on the first host's clock
    parts: Parts  # its steps, then the pause after it
    pause: Parts  # until the next pass's first step; empty if none has come


@dataclass(frozen=True)
class Epochs:
    """A loop's epochs."""

    loop: str
    where: str | None
    epochs: tuple[Epoch, ...]
    paused: Parts  # all pauses together, those inside epochs too
    inside_us: int
    history: Trends


def epochs(scope: Scope) -> Epochs | None:
    rank, loop = scope.rank, scope.loop
    if loop is None or not loop.passes:
        return None
    rows = []
    for epoch in passes_of(rank, loop):
        running = epoch.ended_us is None and epoch.id == loop.passes[-1] and not scope.over
        pause = _split(epoch.pause_us)
        after = pause or ((phases.TEARDOWN, epoch.teardown_us),)
        rows.append(
            Epoch(
                number=epoch.number,
                workers=epoch.loader.num_workers if epoch.loader else None,
                batch_size=epoch.loader.batch_size if epoch.loader else None,
                startup_us=epoch.startup_us,
                steps=epoch.steps,
                step_us=epoch.step_us / epoch.steps if epoch.steps else None,
                teardown_us=None if running else epoch.teardown_us,
                total_us=epoch.wall_us,
                samples_per_s=per_second(epoch.samples, epoch.wall_us),
                samples_inferred=loop.samples_inferred and bool(epoch.samples),
                running=running,
                seen_us=(epoch.ended_us or epoch.began_us) + scope.clock_offset_us,
                parts=((STEPS, epoch.step_us), *after),
                pause=pause,
            )
        )
    where = scope.host.where(loop.site)
    inside_us = Counter(interruptions_us(rank, loop))
    paused = _split(inside_us + Counter(loop.paused_us))
    return Epochs(
        loop_name(rank, loop), where, tuple(rows), paused, inside_us.total(), history(loop)
    )


def _split(pause_us: dict[str, int]) -> Parts:
    return tuple((part, pause_us.get(part, 0)) for part in PAUSE_PARTS) if pause_us else ()
