"""Findings: in brief for the first view, and one at a time in full."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from steptop import units
from steptop.diagnosis.finding import Finding, StackEntry, Unit
from steptop.diagnosis.rules import explain
from steptop_tui.drawing.action import Verb
from steptop_tui.drawing.boxes import FRAME, box, pointer
from steptop_tui.drawing.layout import beside, spread, wrapped
from steptop_tui.drawing.lists import Scroll, Selection
from steptop_tui.drawing.rows import Block, Row, Styled, clickable, dim, gap, text, width_of
from steptop_tui.figures.run import Summary
from steptop_tui.figures.scope import Scope
from steptop_tui.views import do
from steptop_tui.views.base import Area, View
from steptop_tui.views.numbers import place

_MARKS = {"critical": ("!!", "critical"), "warning": ("!", "warning"), "info": ("i", "accent")}
_WIDE, _SIDE_BY_SIDE = 116, 160  # columns
_INDENT = 4
_LEADING_ROWS = 4  # that the selected finding gets below its headline, before others are listed
_FORMATS: dict[Unit, Callable[[float], str]] = {
    "seconds": units.duration,
    "bytes": units.size,
    "share": units.share,
}


def findings_height(area: Area) -> int:
    """The rows that the box could use. It goes by their count, so as not to move with a figure."""
    if not area.run.findings:
        return 2 + len(_no_findings(area.run, area.width - FRAME))
    return 2 + len(area.run.findings) * (7 if area.width < _SIDE_BY_SIDE else 5)


def _no_findings(run: Summary, width: int) -> list[Row]:
    if run.status in ("failed", "killed"):
        more = "e shows the post-mortem." if run.failure else "The Output view may say more."
        return wrapped(f"No finding explains the failure. {more}", width)
    if run.not_judged:
        lead = text("Not judged: " if run.status else "Not judged yet: ", "bold")
        return wrapped(" ".join(run.not_judged), width, "dim", [lead])
    headline = text("No findings. " if run.status else "No findings so far. ", "good bold")
    return wrapped("A stall, a leak or a bottleneck would show here.", width, "dim", [headline])


def findings_box(cursor: Selection, focused: bool, area: Area) -> Block:
    """The selected finding tells its cause and fix, and so do others as far as there is room."""
    run, inner, room = area.run, area.width - FRAME, area.height - 2
    if not run.findings:
        cursor.window(0, room)
        return box("Findings", _cut(_no_findings(run, inner), room), area.width, area.height)
    shown = cursor.window(len(run.findings), max(room - _LEADING_ROWS, 1))
    spare, narrow = room - len(shown), area.width < _WIDE
    entries: dict[int, list[Row]] = {}
    for n in sorted(shown, key=lambda n: n != cursor.index):
        finding = run.findings[n]
        finding = replace(finding, where=None) if narrow else finding
        rows = _brief(finding, focused and n == cursor.index, inner, 1 + spare)
        entries[n] = [clickable(row, do.FINDING(n)) for row in rows]
        spare -= len(rows) - 1
    rows = [row for n in shown for row in entries[n]]
    border = _border(run.findings[0])
    where = run.findings[cursor.index].where  # in the corner, it leaves the headline its row
    corner = [text(place(where, 40), "accent")] if where and narrow else []
    # The bars above average the latest steps, so their figures can differ.
    foot = [] if run.whole else [dim("over the run so far")]
    more = cursor.position()
    return box(
        "Findings", rows, *area[:2], corner=corner, foot=foot, foot_corner=more, border=border
    )


def _border(finding: Finding) -> str:
    return "border" if finding.severity == "info" or finding.resolved else finding.severity


def _mark(finding: Finding) -> Styled:
    mark, colour = ("ok", "dim") if finding.resolved else _MARKS[finding.severity]
    return text(mark.ljust(_INDENT - 1), f"{colour} bold")


def _brief(finding: Finding, selected: bool, width: int, most: int) -> list[Row]:
    """At most that many rows. The fix matters more than the cause, and both less than the fact."""
    where = [text(place(finding.where, 22), "accent")] if finding.where else []
    lead = [pointer(selected), _mark(finding)]
    style = "dim" if finding.resolved else "bold"
    head = wrapped(finding.headline, width - width_of(where) - len(where), style, lead)
    if len(head) > max(most - (2 if finding.catch else 1), 1):
        head = [[*lead, text(finding.headline, style)]]
    head[0] = spread(head[0], where, width)
    indent = [gap(_INDENT)]
    fix = _fix(finding, width, most - len(head))
    cause = _cut(wrapped(_why(finding), width, "", indent), most - len(head) - len(fix))
    return head + cause + fix


def _why(finding: Finding) -> str:
    return f"{finding.detail} {finding.cause}".strip()


def _fix(finding: Finding, width: int, most: int) -> list[Row]:
    """The advice in at most that many rows, and never without its catch."""
    indent = [gap(_INDENT)]
    advice = wrapped(f"{finding.advice} {_gain(finding)}", width, "good", indent)
    if not finding.catch:
        return _cut(advice, most - (most > 2 and bool(_why(finding))))
    if most < 2:
        return []
    catch = wrapped(f"The catch: {finding.catch}", width, "", indent)
    advice = _cut(advice, max(most - len(catch), most * 2 // 3))
    return advice + _cut(catch, most - len(advice))


def _gain(finding: Finding) -> str:
    if not finding.predicted_speedup:
        return ""
    factor = units.factor(finding.predicted_speedup).capitalize()
    return f"{factor} as fast {finding.condition}".rstrip() + "."


def _notes(run: Summary) -> list[str]:
    return [*(f"Not judged: {reason}" for reason in run.not_judged), *run.notices]


def _cut(rows: list[Row], most: int) -> list[Row]:
    """What has no room runs on in the last row, where the box ends it with an ellipsis."""
    if len(rows) <= most or most <= 0:
        return rows[: max(most, 0)]
    return [*rows[: most - 1], [*rows[most - 1], gap(), rows[most][-1]]]


class FindingsView(View[None]):
    """Each finding in full, and then the notices. Tab goes to the next."""

    title = "Findings"
    terms = (
        ("!! ! i", "Critical, a warning, information. ok: a hang that has cleared."),
        ("Lost", "The time that this cause has cost, and its share of the run without setup."),
        ("Gain", "What a model of this run predicts for the change. Where it cannot tell, there "
         "is no figure."),
        ("Catch", "What following the advice costs, or changes in the job's results."),
        ("Change", "Code to paste. It leaves the job's results as they were."),
        ("Stack", "Of whoever is awaited, the innermost call first."),
        ("Note", "Something that steptop could not judge, a probe that is off or a damaged file."),
    )  # fmt: skip

    def __init__(self, index: int) -> None:
        super().__init__()
        self.cursor = Selection(index=index)
        self._key: object = None  # of the finding shown, which keeps the selection as they reorder
        self.on(do.SELECT, self._select)
        self.on(do.FOCUS, lambda: do.SELECT((self.cursor.index + 1) % max(self.cursor.count, 1)))

    def responds(self, verb: Verb[...]) -> bool:
        return super().responds(verb) and (verb is not do.FOCUS or self.cursor.count > 1)

    def present(self, figures: None, area: Area) -> Block:
        keys = [*(finding.key for finding in area.run.findings), *_notes(area.run)]
        self.cursor.count = len(keys)
        if self._key in keys:
            self.cursor.select(keys.index(self._key))
        self._key = keys[self.cursor.index] if keys else None
        return self.draw(None, area)

    def figures(self, scope: Scope) -> None:
        return None

    def draw(self, figures: None, area: Area) -> Block:
        run, width, height = area.run, area.width, area.height
        if not (count := len(run.findings) + len(_notes(run))):
            return findings_box(self.cursor, False, area)
        if count == 1:  # a list would only repeat its headline
            return self._detail(area)
        wide = width >= _SIDE_BY_SIDE
        side, low = (width // 3, height) if wide else (width, min(count, height // 6) + 2)
        listing = self._listing(area.sized(side, low), rows_each=3 if wide else 1)
        detail = self._detail(
            area.sized(width - side, height) if wide else area.sized(width, height - low)
        )
        return beside(listing, detail) if wide else listing + detail

    def _listing(self, area: Area, rows_each: int) -> Block:
        run = area.run
        items = [(_mark(finding), finding.headline) for finding in run.findings]
        items += [(text("*  ", "warning bold"), f"Note: {notice}") for notice in _notes(run)]
        rows = []
        for n in self.cursor.window(len(items), (area.height - 2) // rows_each):
            (mark, words), chosen = items[n], n == self.cursor.index
            style = "bold" if chosen else ""
            entry = wrapped(words, area.width - FRAME, style, [pointer(chosen), mark])
            rows += [clickable(row, do.SELECT(n)) for row in _cut(entry, rows_each)]
        corner = [dim(f"{self.cursor.index + 1} of {len(items)}")]
        return box(self.title, rows, area.width, area.height, corner=corner)

    def _detail(self, area: Area) -> Block:
        findings, index = area.run.findings, self.cursor.index
        inner = min(area.width - FRAME, 116)
        if index < len(findings):
            title, border = findings[index].rule, _border(findings[index])
            rows = _in_full(findings[index], inner, area.run.ranks > 1)
        else:
            title, border = "Note", "border"
            rows = wrapped(_notes(area.run)[index - len(findings)], inner)
        shown = [rows[n] for n in self.place.window(len(rows), area.height - 2)]
        return box(title, shown, *area[:2], foot_corner=self.place.position(), border=border)

    def _select(self, index: int) -> None:
        self.cursor.select(index)
        self._key, self.place = None, Scroll()


def _in_full(finding: Finding, width: int, ranked: bool) -> list[Row]:
    def entry(label: str, lines: list[str], style: str = "") -> list[Row]:
        """Each line keeps its indentation, since it may be code."""
        return [
            row
            for n, line in enumerate(lines)
            for lead in [
                dim(("" if n else label).ljust(10) + " " * (len(line) - len(line.lstrip())))
            ]
            for row in wrapped(line.strip(), width, style, [lead])
        ]

    lost, gain = "", _gain(finding)
    if finding.lost_s:
        lost = units.duration(finding.lost_s)
        lost += f", {units.share(finding.share)} of the run" if finding.share else ""
    if gain and finding.next_bottleneck:
        gain += f" Then {units.phase_in_words(finding.next_bottleneck)} would cost most."
    ranks = ", ".join(map(str, finding.ranks)) if ranked else ""
    evidence = [
        _evidence(finding, name)
        for name, fact in finding.evidence.items()
        if fact not in (None, {})
    ]
    rows = [
        *wrapped(finding.message, width, "bold"),
        [],
        *entry("Why", [finding.cause]),
        *entry("Where", [finding.where or ""], "accent"),
        *entry("Ranks", [ranks]),
        *entry("Lost", [lost]),
        *entry("Fix", [finding.advice]),
        *entry("Catch", [finding.catch or ""]),
        *entry("Change", (finding.change or "").splitlines(), "good bold"),
        *entry("Gain", [gain], "good"),
        *entry("Stack", [_frame(frame) for frame in reversed(finding.frames)]),
        *entry("Evidence", evidence, "dim"),
    ]
    for n, paragraph in enumerate(explain(finding.rule).split("\n\n")):
        rows += [
            [],
            *entry("" if n else "About", [" ".join(paragraph.replace("`", "").split())], "dim"),
        ]
    return rows


def _frame(frame: StackEntry) -> str:
    return str(replace(frame, path=frame.path.rpartition("/")[2]))


def _evidence(finding: Finding, name: str) -> str:
    """A figure is shown with its unit, so its label does without the key's ``_s``."""
    value, unit = finding.evidence[name], finding.units.get(name)
    if unit == "seconds":
        name = name.removesuffix("_s")
        name += " time" if name in finding.evidence else ""
    shown = _FORMATS[unit](value) if unit and isinstance(value, int | float) else _fact(value)
    return f"{name.replace('_', ' ')}: {shown}"


def _fact(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_fact(part)}" for name, part in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_fact, value))
    if isinstance(value, float):
        return units.number(value)
    return units.DASH if value is None else str(value)
