"""A comparison of two runs, for people."""

from __future__ import annotations

from collections.abc import Iterator

from steptop.diagnosis.finding import Finding
from steptop.reports.compare import BETWEEN_PASSES
from steptop.reports.comparison import ComparedRun, Comparison, LoopChange
from steptop.reports.document import Block, Heading, Paragraph, Table, as_text
from steptop.units import DASH, about, duration, number, short_place

NEGLIGIBLE_SHARE = 0.001
WIDEST_CELL = 26
SHOWN_LOGGED = 8
_CHANGES = {"gone": "gone", "new": "new", "stayed": "still there", "not_judged": "not judged"}


def describe(comparison: Comparison) -> str:
    """The verdict comes last, where the eye falls."""
    runs = comparison.before, comparison.after
    names = (f"{run.name or 'a run'} ({duration(run.duration_s)})" for run in runs)
    blocks: list[Block] = [Heading("steptop: from {} to {}".format(*names), level=1)]
    kinds = [loop.kind for loop in comparison.loops]
    for loop in comparison.loops:
        blocks += _loop(loop, several=kinds.count(loop.kind) > 1)
    settings = {key: pair for key, pair in comparison.settings.items() if key != "command"}
    blocks += [*_settings(comparison.arguments | settings), *_logged(*runs)]
    blocks += _findings(comparison.findings)
    if reasons := comparison.not_comparable:
        blocks.append(Heading(f"Not comparable: {'; '.join(reasons)}."))
    else:
        blocks += _verdict(comparison.loops[0])
    return as_text([*blocks, *comparison.notes])


def _verdict(loop: LoopChange) -> Iterator[Block]:
    unclear, load = loop.verdict == "within noise", loop.load
    noise = "with too few steps to judge noise"
    if loop.noise is not None:
        ratio, spread = 1 + loop.slowdown, 1 + loop.noise
        least, most = sorted((ratio, ratio / load))
        bounds = f"{least / spread - 1:+.0%} to {most * spread - 1:+.0%}"
        noise = f"{'within' if unclear else 'beyond'} noise ({bounds})"
    # Of a gain, only the part that a quieter machine cannot explain is the code's.
    gain = f"{loop.speedup:.2f}x" if load >= 1 else f"At least {loop.speedup * load:.2f}x"
    lead = "Slower" if loop.verdict == "slower" else f"{gain} as fast"
    if unclear:
        lead = "No clear change" if load == 1 else "Cannot tell"
    yield Heading(f"{lead}: {loop.slowdown:+.1%} time {_each(loop)}, {noise}.")
    if load != 1:
        busier = "after" if load > 1 else "before"
        yield Paragraph(
            f"The job waited longer for a core in the run {busier}. A busier machine alone can "
            f"make it take {max(load, 1 / load):.1f}x as long."
        )


def _loop(loop: LoopChange, several: bool) -> Iterator[Block]:
    before, after = loop.before, loop.after
    counts = (about(number(side.steps), side.steps_inferred) for side in (before, after))
    steps = "{} and {} steps".format(*counts)
    place = f" at {short_place(loop.where)}" if several else ""
    yield Heading(f"{loop.kind.capitalize()} loop{place}, cost {_each(loop)} ({steps})")
    rows = []
    for name, times in loop.phases.items():
        old_s, new_s = times.before_s, times.after_s
        if max(old_s / before.total_s, new_s / after.total_s) >= NEGLIGIBLE_SHARE:
            figures = [
                about(duration(old_s), before.estimated),
                about(duration(new_s), after.estimated),
            ]
            label = "between epochs" if name == BETWEEN_PASSES else name
            rows.append([label, *figures, _difference(new_s - old_s)])
    old_s, new_s = before.total_s, after.total_s
    rows.append(["total", duration(old_s), duration(new_s), _difference(new_s - old_s)])
    unit, old, new = "steps", before.steps_per_s, after.steps_per_s
    if loop.per == "update":
        unit, old, new = "updates", 1 / old_s, 1 / new_s
    if before.samples_per_s and after.samples_per_s:
        unit, old, new = "samples", before.samples_per_s, after.samples_per_s
    rates = (
        about(number(rate), side.samples_inferred if unit == "samples" else side.steps_inferred)
        for rate, side in ((old, before), (new, after))
    )
    rows.append([f"{unit}/s", *rates, f"{new / old - 1:+.1%}"])
    yield Table(["phase", "before", "after", "change"], rows)


def _each(loop: LoopChange) -> str:
    return "an update" if loop.per == "update" else f"a {loop.per}"


def _difference(time_s: float) -> str:
    time_s = round(time_s, 6)
    return f"+{duration(time_s)}" if time_s > 0 else duration(time_s)


def _settings(settings: dict[str, dict[str, object]]) -> Iterator[Block]:
    if not settings:
        return
    yield Heading("Settings that differ")
    rows = [[key, *map(_cell, values.values())] for key, values in settings.items()]
    narrow = [row for row in rows if max(map(len, row[1:])) <= WIDEST_CELL]
    if narrow:
        yield Table(["setting", "before", "after"], narrow, (0, 1, 2))
    for key, old, new in (row for row in rows if row not in narrow):
        yield from (f"{key} before: {old}", f"{key} after: {new}")


def _cell(value: object) -> str:
    return DASH if value is None else str(value)


def _logged(before: ComparedRun, after: ComparedRun) -> Iterator[Block]:
    names = list(before.logged | after.logged)
    if rows := [[name, before.last_logged(name), after.last_logged(name)] for name in names]:
        yield Heading("Last logged values")
        yield Table(["name", "before", "after"], rows[:SHOWN_LOGGED])
    if len(rows) > SHOWN_LOGGED:
        yield f"--json has all {len(rows):,}."


def _findings(findings: dict[str, list[Finding]]) -> Iterator[Block]:
    rows = [
        [label, found.rule, short_place(found.where), duration(found.lost_s)]
        for key, label in _CHANGES.items()
        for found in findings[key]
    ]
    if rows:
        yield Heading("Findings")
        yield Table(["change", "rule", "where", "lost"], rows, (0, 1, 2))
