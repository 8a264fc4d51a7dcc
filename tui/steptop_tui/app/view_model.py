"""Turns the player's readings into frames: immutable, and all that the screen draws from."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean, median_low
from typing import Any

from steptop.diagnosis.finding import Finding
from steptop.diagnosis.governor import RuleGovernor
from steptop.diagnosis.rules import diagnose
from steptop.diagnosis.steadiness import SteadyAdvice
from steptop.model.job import is_captured
from steptop.protocol.console import Prompt
from steptop.protocol.entries import Alert
from steptop_tui.figures.run import Summary, summary
from steptop_tui.figures.scope import Choice, choose
from steptop_tui.sources.base import LinkState, Moment
from steptop_tui.sources.log import Query
from steptop_tui.sources.player import Mode, Player
from steptop_tui.views.base import View
from steptop_tui.views.output import read_output

# The rules are rerun at once when the collector raises an alert. In between they only bring the
# findings' figures up to date, which may take this share of a core, at least this far apart.
RULES_SHARE = 0.005
RULES_APART_S = (0.9, 5.0)
WHOLE_RUN_APART_US = 2_000_000  # charts of the whole run change too little to redraw them sooner
FRAME_CPU_S = 0.006  # frames that cost more come less often: 2.4% of a core at four a second
SLOWEST_PERIOD_S = 1.0
RECENT_FRAMES = 12  # so many that some have run the rules, or redrawn the charts
COSTLIEST = 4  # times the usual frame; one beyond that, such as a seek, counts as no more


@dataclass(frozen=True)
class Playback:
    """Where in time the screen is, and how the link stands."""

    mode: Mode = "CONNECTING"
    link: LinkState = "connecting"
    following: bool = True
    speed: float = 1.0
    at_us: int = 0
    end_us: int = 0
    age_s: float = 0.0
    alerts: tuple[Alert, ...] = ()
    epochs_us: tuple[int, ...] = ()
    last_step: int = 0
    prompt: Prompt | None = None
    captured: bool = False
    numbers: tuple[int, int] = (0, 0)  # the first and last step that `g` can go to


@dataclass(frozen=True)
class Snapshot:
    """All that one frame shows."""

    view: View[Any]
    figures: object = None  # what that view gathered
    run: Summary = field(default_factory=Summary)
    playback: Playback = Playback()


class ViewModel:
    """Makes snapshots. ``frame`` may block, so it is called off the interface's thread."""

    def __init__(self, player: Player, clock: Callable[[], float] = time.monotonic) -> None:
        self._player, self._clock = player, clock
        self._findings: list[Finding] = []
        self._diagnosed: tuple[object, object] = (None, None)  # which moment, and which events
        self._governor = RuleGovernor(diagnose, RULES_SHARE, RULES_APART_S, time.thread_time)
        self._advice = SteadyAdvice()
        self._period: object = None
        self._latest: tuple[object, Snapshot] | None = None

    def frame(self, view: View[Any], choice: Choice, query: Query | None = None) -> Snapshot:
        """``query`` says which lines of the log the view shows, if it shows any."""
        player = self._player
        reading = player.read()
        moment = [(job.seq, job.now_us, job.truncated) for job in reading.hosts]
        self._diagnose(reading, moment)
        wanted = (view, choice, moment, reading.notices, self._diagnosed)
        if self._latest is None or self._latest[0] != wanted:
            scope = choose(reading.hosts, self._findings, choice)
            run = summary(reading.hosts, self._findings, scope)
            run = replace(run, notices=tuple(dict.fromkeys(reading.notices + run.notices)))
            figures = self._steadied(view, view.gather(reading.hosts, scope), run, reading)
            self._latest = wanted, Snapshot(view, figures, run)
        playback = Playback(
            player.mode,
            reading.link,
            player.following,
            player.speed,
            reading.at_us,
            reading.end_us,
            reading.age_s,
            reading.alerts,
            reading.epochs_us,
            reading.last_step,
            reading.prompt,
            any(map(is_captured, reading.hosts)),
            reading.numbers,
        )
        frame = replace(self._latest[1], playback=playback)
        if query and reading.hosts:
            output = read_output(player.source, reading.hosts, query, player.following)
            return replace(frame, figures=output)
        return frame

    def _steadied(self, view: View[Any], figures: Any, run: Summary, reading: Moment) -> object:
        """At the live edge, keeps the view's slowly changing figures of the frame before."""
        period = (view, run.position, run.loop, run.whole, reading.at_us // WHOLE_RUN_APART_US)
        same, self._period = period == self._period, period
        before = self._latest[1].figures if self._latest else None
        if same and self._player.mode == "LIVE" and view.slow_figures and figures and before:
            return replace(figures, **{name: getattr(before, name) for name in view.slow_figures})
        return figures

    def _diagnose(self, reading: Moment, moment: object) -> None:
        events = [(job.alerts[-1:], job.ended, job.truncated) for job in reading.hosts]
        if moment == self._diagnosed[0]:
            return
        routine = self._player.following and events == self._diagnosed[1]
        if routine and self._clock() < self._governor.due_s:
            return
        self._findings = self._governor.run(reading.hosts, self._clock())
        if self._player.mode == "LIVE":
            self._findings = self._advice.of(self._findings, reading.at_us)
        if not self._player.following:
            self._governor.due_s = 0.0  # back at the live edge, they are due at once
        self._diagnosed = moment, events


class RefreshRate:
    """How long to wait for the next frame, so that the viewer stays light beside the job."""

    def __init__(self, refresh: float, cpu_clock: Callable[[], float] = time.process_time) -> None:
        self._shortest_s, self._cpu_clock = 1 / refresh, cpu_clock
        self._costs_s: deque[float] = deque(maxlen=RECENT_FRAMES)
        self._cpu_s = cpu_clock()

    def period_s(self, mode: Mode) -> float:
        """Call it once a frame."""
        before_s, self._cpu_s = self._cpu_s, self._cpu_clock()
        self._costs_s.append(self._cpu_s - before_s)
        most_s = COSTLIEST * median_low(self._costs_s)
        cost_s = fmean(min(each_s, most_s) for each_s in self._costs_s)
        wanted_s = self._shortest_s * cost_s / FRAME_CPU_S
        if mode in ("PAUSED", "ENDED"):
            wanted_s = SLOWEST_PERIOD_S
        elif mode != "LIVE":  # a replay has no job to spare
            wanted_s = 0
        return max(self._shortest_s, min(wanted_s, SLOWEST_PERIOD_S))
