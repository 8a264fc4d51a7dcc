"""Many runs in one table, fastest first, each held against the first that was named."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from steptop.model.job import Job
from steptop.reports import arguments
from steptop.reports.compare import Incomparable, compare, compared_run
from steptop.reports.comparison import ComparedRun, Comparison, LoopSpeed
from steptop.reports.document import Block, Heading, Table, as_text
from steptop.reports.report import build_report
from steptop.units import DASH, about, duration, number

SHOWN_LOGGED = 4


class RankedRun(Struct):
    """One of the runs. The baseline has no ``comparison``, nor has a run with an ``error``."""

    run: ComparedRun
    arguments: dict[str, str | None]  # those that are not the same in all the runs
    baseline: bool = False
    speedup: float | None = None  # None too where it is not comparable
    speed: LoopSpeed | None = None
    comparison: Comparison | None = None
    error: str | None = None


def rank_runs(baseline: Job, others: Sequence[Job]) -> list[RankedRun]:
    """Raises ``Incomparable`` only for the baseline: one crash must not hide a whole sweep."""
    itself = compare(baseline, baseline)
    commands = [job.info.command if job.info else [] for job in (baseline, *others)]
    first, *rest = arguments.differing(commands)
    ranked = [RankedRun(itself.before, first, True, 1.0, itself.loops[0].before)]
    for job, own in zip(others, rest, strict=True):
        try:
            found = compare(baseline, job, ("the baseline", "this run"))
        except Incomparable as error:
            ranked.append(RankedRun(compared_run(build_report(job)), own, error=str(error)))
        else:
            speedup = None if found.not_comparable else found.speedup
            ranked.append(RankedRun(found.after, own, False, speedup, found.loops[0].after, found))
    return sorted(ranked, key=lambda row: -(row.speedup or 0))


def describe_ranking(ranked: Sequence[RankedRun]) -> str:
    names = list(ranked[0].arguments)
    logged = list(dict.fromkeys(name for row in ranked for name in row.run.logged))
    speeds = [row.speed for row in ranked if row.speed]
    rates = ["samples/s"] if any(speed.samples_per_s for speed in speeds) else []
    header = ["run", "id", *names, "time", *rates, "speed", *logged[:SHOWN_LOGGED]]
    rows = [
        [
            row.run.name or DASH,
            row.run.id or DASH,
            *(row.arguments[name] or DASH for name in names),
            duration(row.run.duration_s),
            *(_rate(row.speed) for _ in rates),
            _speed(row),
            *(row.run.last_logged(name) for name in logged[:SHOWN_LOGGED]),
        ]
        for row in ranked
    ]
    blocks: list[Block] = [Heading(f"steptop: {len(ranked)} runs, fastest first", level=1)]
    blocks.append(Table(header, rows, range(2 + len(names))))
    if any(_speed(row).startswith("~") for row in ranked):
        blocks.append("~ is within noise of the baseline.")
    if len(logged) > SHOWN_LOGGED:
        blocks.append(f"--json has all {len(logged)} logged values.")
    for row in ranked:
        reasons = [row.error] if row.error else []
        reasons += row.comparison.not_comparable if row.comparison else []
        reasons += [] if row.run.status == "finished" else [f"its status is {row.run.status}"]
        blocks += [f"{row.run.id}: {'; '.join(reasons)}."] if reasons else []
    return as_text([*blocks, "To see why two differ: steptop compare ID ID"])


def _rate(speed: LoopSpeed | None) -> str:
    if speed is None or speed.samples_per_s is None:
        return DASH
    return about(number(speed.samples_per_s), speed.samples_inferred)


def _speed(row: RankedRun) -> str:
    if row.speedup is None or row.comparison is None:
        return "baseline" if row.baseline else DASH
    return f"{'~' if row.comparison.verdict == 'within noise' else ''}{row.speedup:.2f}x"
