"""The whole screen: header, tabs, the view, a status row, the scrubber and the footer."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from steptop import units
from steptop_tui.app.controls import Controls
from steptop_tui.app.keys import Key
from steptop_tui.app.view_model import Playback
from steptop_tui.drawing.bars import meter
from steptop_tui.drawing.layout import centred, filled, fit, joined, spread, wrapped
from steptop_tui.drawing.rows import Block, Row, Styled, clickable, dim, gap, runs, text, width_of
from steptop_tui.drawing.theme import Theme
from steptop_tui.figures.run import LongPhase, Standing, Summary
from steptop_tui.views import do
from steptop_tui.views.base import Area
from steptop_tui.views.detail import DetailView
from steptop_tui.views.findings import FindingsView
from steptop_tui.views.numbers import loss, place
from steptop_tui.views.output import OutputView
from steptop_tui.views.overview import OverviewView
from steptop_tui.views.postmortem import PostmortemView, banner
from steptop_tui.views.ranks import RanksView
from steptop_tui.views.values import ValuesView

SMALLEST = (76, 22)  # so that 80x24 still does inside tmux or an editor's frame
ABOVE_VIEW = 2  # rows: the header and the tabs
TALL = 30  # rows from which a run that has ended has the scrubber at once
STALE_S = 2
_TYPING_HINTS = (("enter", "send"), ("esc", "not now"), ("ctrl+d", "end of input"))
_MODE_STYLES = {"LIVE": "good", "PAUSED": "warning", "REPLAY": "accent", "DISCONNECTED": "critical"}


def page(controls: Controls, width: int, height: int, look: Theme) -> Block:
    if width < SMALLEST[0] or height < SMALLEST[1]:
        return _too_small(width, height)
    frame = controls.frame
    run, playback = frame.run, frame.playback
    alarm = [] if _on_screen(controls, "not-finite") else _not_finite(run, width)
    room = width - width_of(alarm)
    below = [fit(_status(controls, room), room) + alarm]
    if not playback.following or (height >= TALL and playback.link == "ended"):
        below.append(_scrubber(run, playback, width))
    if controls.typing:
        below.append(fit([text(" Input > ", "accent bold")], width))
    failed = _banner(controls, width, height)
    area = Area(width, height - ABOVE_VIEW - len(failed) - len(below) - 1, look, run)
    body = frame.view.present(frame.figures, area)
    below.append(_footer(controls, width))  # only now does the view know which keys it answers
    if controls.dialog:
        body = [[Styled("".join(span.text for span in row), "border")] for row in body]
    if isinstance(frame.view, OverviewView) and run.standing:  # which has a chart of the loss
        run = replace(run, standing=replace(run.standing, loss=None))
    return [_header(run, playback, width), _tabs(controls, width), *failed, *body, *below]


def _on_screen(controls: Controls, rule: str) -> bool:
    """Whether the view itself has that rule's alert, so that the status row need not."""
    frame = controls.frame
    lists = isinstance(frame.view, OverviewView | FindingsView)
    return lists and any(one.rule == rule and not one.resolved for one in frame.run.findings[:1])


def above_view(controls: Controls, width: int, height: int) -> int:
    return ABOVE_VIEW + len(_banner(controls, width, height))


def _banner(controls: Controls, width: int, height: int) -> Block:
    frame = controls.frame
    return [] if isinstance(frame.view, PostmortemView) else banner(frame.run, width, height)


def _too_small(width: int, height: int) -> Block:
    rows = wrapped("The terminal is too small", width, "bold")
    rows += wrapped(f"It is {width}x{height}; steptop needs {SMALLEST[0]}x{SMALLEST[1]}.", width)
    rows += wrapped("q leaves, and training goes on.", width, "dim")
    above: list[Row] = [[]] * (max(height - len(rows), 0) // 2)
    return filled(above + [centred(row, width) for row in rows], width, height)


def _header(run: Summary, playback: Playback, width: int) -> Row:
    style = _MODE_STYLES.get(playback.mode, "dim")
    if playback.mode == "ENDED" and run.status in ("failed", "killed"):
        style = "critical"
    state = [text(f" {playback.mode} ", f"{style} bold reverse", do.PAUSE())]
    state += [gap(), text(units.clock(run.elapsed_s))]
    about = [text(run.device, "dim"), gap(2)] if run.device else []
    if run.ranks > 1:
        member = "process" if run.separate else "rank"
        about = [text(f"{member} {run.rank}", "bold", do.SHOW(RanksView)), gap(), *about]
    if width >= 140 and run.host:
        about = [dim(run.host), gap(2), *about]
    lead = [gap(), text("steptop", "accent bold"), gap(2)]
    room = width - width_of([*lead, *about, *state]) - 4
    name = [text(run.name, "bold")]
    progress = joined(_standing(run.standing), room - min(width_of(name), 12))
    name = fit(name, min(width_of(name), room - width_of(progress), 40))
    return spread([*lead, *name, gap(2), *about, *state], [*progress, gap()], width)


def _standing(standing: Standing | None) -> list[Row]:
    """What has no room is left out from the end."""
    if standing is None:
        return []
    step = units.about(f"{standing.step:,}", standing.inferred)
    if standing.total:  # of one width throughout, so that nothing before it moves
        step = f"{step}/{standing.total:,}".rjust(2 * len(f"{standing.total:,}") + 1)
    loop = [text(standing.loop)]
    if standing.epoch:
        loop += [dim(" epoch "), text(standing.epoch)]
    elif standing.interlude and standing.within:
        loop.append(text(f" {standing.within.done:,}/{standing.within.total:,}"))
    left_s = standing.whole.left_s if standing.whole else None
    left = [] if left_s is None else [[text(f"~{units.clock(left_s)}"), dim(" left")]]
    learning = []
    if standing.loss is not None and math.isfinite(standing.loss):  # else there is an alarm
        learning = [[dim("loss "), text(loss(standing.loss))]]
    return [[dim("step "), text(step)], *left, *learning, loop]


def _tabs(controls: Controls, width: int) -> Row:
    row: Row = []
    for number, view in enumerate(controls.views):
        if isinstance(view, RanksView) and not controls.holds("ranks"):
            continue
        here = number == controls.tab and not controls.pages
        if here:
            tab = [text(f" {number + 1} {view.title} ", "accent bold reverse")]
        else:
            tab = [dim(f" {number + 1} "), text(f"{view.title} ")]
        row += clickable(tab, do.SHOW(type(view)))
    command = [dim(controls.frame.run.command), gap()]
    return spread(row, command if width_of(row + command) + 2 < width else [], width)


def _status(controls: Controls, width: int) -> Row:
    """The one thing that most needs saying."""
    run, playback = controls.frame.run, controls.frame.playback
    more = f" (and {len(run.notices) - 1} more)" if len(run.notices) > 1 else ""
    notice = [text(f" Note: {run.notices[0]}{more}", "warning")] if run.notices else []
    notice = clickable(notice, do.FINDING(len(run.findings)))
    ongoing = any(finding.ongoing for finding in run.findings)
    if controls.remark:
        return [text(f" {controls.remark}", "accent bold")]
    if playback.prompt and (controls.typing or not ongoing):
        words = [text(" The job waits for input.", "accent bold")]
        return words if controls.typing else clickable([*words, dim("  i answers")], do.ASK_INPUT())
    if playback.mode == "DISCONNECTED":
        return notice or [text(" No word from the run; trying again.", "critical")]
    if run.stepped_aside:
        words = [text(f" Not watched to the end: {run.stepped_aside}", "critical bold")]
        return clickable(words, do.FINDING(len(run.findings)))
    if run.status:
        ending = _ending(run)
        return ending + notice if run.status != "truncated" or not notice else notice
    if ongoing and _on_screen(controls, "hang"):
        return clickable([dim(" t shows the stacks of the job and its workers")], do.STACKS())
    if run.long_phase and (run.long_phase.unusual or run.long_phase.debugger):
        return _long_phase(run.long_phase, ongoing)
    return notice or _progress(run.standing, width)


def _not_finite(run: Summary, width: int) -> Row:
    """A small terminal has no room for the chart that would show it."""
    if not run.not_finite:
        return []
    words = [text(f" {run.not_finite[0]} ", "critical bold reverse", do.OPEN(ValuesView))]
    return [gap(), *fit(words, min(width_of(words), width // 3)), gap()]


def _ending(run: Summary) -> Row:
    if run.is_trace:
        took = units.duration(run.elapsed_s)
        return [text(f" A trace of {took}. Its times include the profiler's overhead.")]
    if run.status == "finished":
        spoilt = any(one.severity == "critical" and not one.resolved for one in run.findings)
        words = f" The job finished after {units.duration(run.elapsed_s)}."
        return [text(words, "" if spoilt else "good")]
    if run.status == "ended":
        return [text(f" The job ended after {units.duration(run.elapsed_s)}; how is unknown.")]
    if run.status == "truncated":
        return [text(" The recording stops short: how the job ended is unknown.", "warning")]
    if run.failure:  # the banner has said so
        code = "" if run.exit_code is None else f", with exit code {run.exit_code}"
        return [text(f" The job ended after {units.duration(run.elapsed_s)}{code}.")]
    code = "" if run.exit_code is None else f" (exit {run.exit_code})"
    error = f" after {units.duration(run.elapsed_s)}."
    return [
        text(
            f" {(run.status or '').capitalize()}{code}{error}", "critical bold", do.SHOW(OutputView)
        )
    ]


def _long_phase(phase: LongPhase, alarming: bool) -> Row:
    """A healthy job has long phases too, so only the rules make it a warning."""
    doing = "Stopped for a debugger or input" if phase.debugger else f"In {phase.phase}"
    words = f" {doing} for {units.clock(phase.seconds)}"
    words += "" if phase.worker is None else f", waiting for worker {phase.worker}"
    words += f", at {place(phase.where)}" if phase.where else ""
    style = "warning bold" if alarming else "accent"
    return clickable([text(words, style), dim("  t shows the stacks")], do.STACKS())


def _progress(standing: Standing | None, width: int) -> Row:
    """Of the whole run, with where its total comes from, or else of this pass."""
    if standing is None or not (progress := standing.whole or standing.within):
        return []
    within = "this epoch" if standing.epoch else standing.loop
    name = f"progress by {progress.source}" if standing.whole else within
    count = f"{progress.done:,}/{progress.total:,}".rjust(2 * len(f"{progress.total:,}") + 1)
    done, lead = progress.done / progress.total, [dim(f" {name} ")]
    lead += [] if standing.total else [text(f"{count} ")]  # else the header has it
    tail = [text(units.share(done).rjust(5)), gap()]
    if not standing.whole and progress.left_s is not None:  # the header has the run's
        tail += [text(f" ~{units.clock(progress.left_s)}"), dim(" left ")]
    elif not standing.whole:
        tail.append(gap(13))
    return [*lead, *meter(done, max(width - width_of(lead + tail), 0)), *tail]


def _scrubber(run: Summary, playback: Playback, width: int) -> Row:
    end = units.clock(playback.end_us / 1e6)
    lead = [text(f" {units.clock(playback.at_us / 1e6).rjust(len(end))} ", "bold")]
    step = f"{run.step:,}".rjust(len(f"{playback.numbers[1]:,}"))
    speed = "" if playback.following else f"{playback.speed:g}x"
    tail = [dim(f" {end}  step "), text(step), text(f"{speed:>6} ", "accent")]
    length = width - width_of(lead + tail)

    def column(at_us: int) -> int:
        return round(min(max(at_us / max(playback.end_us, 1), 0), 1) * (length - 1))

    here = column(playback.at_us)
    cells = [("━", "accent")] * here + [("─", "border")] * (length - here)
    if len(playback.epochs_us) <= length // 2:
        for x in map(column, playback.epochs_us):
            cells[x] = ("┿", "accent") if x < here else ("┼", "dim")
    for alert in sorted(playback.alerts, key=lambda alert: alert.severity == "critical"):
        if alert.severity != "info":
            cells[column(alert.at_us)] = ("!", f"{alert.severity} bold")
    cells[here] = ("●", "bold")
    return [*lead, *clickable(runs(cells), do.SCRUB(0)), *tail]


def _footer(controls: Controls, width: int) -> Row:
    playback = controls.frame.playback
    age: Row = []
    if playback.link in ("live", "disconnected") and playback.following:
        age = [dim("<2 s behind ")]
        if playback.age_s >= STALE_S:
            age = [text(f"{units.clock(playback.age_s)} behind ", "warning bold")]
    if controls.closes_in_s is not None:
        age = [text(f"closing in {controls.closes_in_s:>2} s; any key stays ", "warning bold")]
    keys = [key for key in controls.offered() if key.hint and controls.holds(key.hint_when)]
    keys = [key for key in keys if key.action != do.OPEN(type(controls.view))]
    hints = [
        _hint(list(group), _wording(hint, controls))
        for hint, group in itertools.groupby(keys, key=lambda key: key.hint)
    ]
    if controls.dialog:
        hints = [[text("enter ", "accent bold"), dim("done" if controls.dialog.submit else "run")]]
        hints += [_hint([key], key.hint) for key in controls.dialog.keys]
    elif controls.typing:
        hints = [[text(f"{key} ", "accent bold"), dim(words)] for key, words in _TYPING_HINTS]
    return spread([gap(), *joined(hints, width - width_of(age) - 3)], age, width)


def _wording(hint: str, controls: Controls) -> str:
    playback = controls.frame.playback
    if hint == "quit" and playback.link != "ended":
        return "detach"
    if hint == "pause":
        return {"PAUSED": "resume", "ENDED": "replay"}.get(playback.mode, hint)
    if hint == "next" and isinstance(controls.view, DetailView):
        return "next table"
    return controls.view.opens if hint == "details" else hint


def _hint(keys: list[Key], words: str) -> Row:
    names = [Styled(f"{key.name} ", "accent bold", key.action) for key in keys]
    return [*names, Styled(words, "dim", keys[-1].action)]
