"""Decides when to run the rules, and which of their findings are news."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from steptop.analysis.finding import Finding
from steptop.analysis.rules import diagnose
from steptop.analysis.state import JobState
from steptop.wire.entries import Alert

# Each a little under a number of ticks. The pause grows with what the rules cost.
SHORTEST_PAUSE_US = 400_000
LONGEST_PAUSE_US = 900_000
CORE_SHARE = 0.005


class Alerts:
    def __init__(self, rules: Callable[[Sequence[JobState]], list[Finding]] = diagnose) -> None:
        self._rules = rules
        self._raised: set[object] = set()
        self._due_us = 0

    def check(self, state: JobState, *, now: bool = False) -> list[Finding]:
        """The findings that have begun since the last call."""
        stalled = any(rank.stalls and not rank.stalls[-1].over for rank in state.ranks.values())
        if state.now_us < self._due_us and not (now or stalled):
            return []
        self._due_us = state.now_us + LONGEST_PAUSE_US
        began_s = time.thread_time()
        findings = self._rules([state])
        affordable_us = int((time.thread_time() - began_s) * 1e6 / CORE_SHARE)
        self._due_us = min(self._due_us, state.now_us + max(affordable_us, SHORTEST_PAUSE_US))

        # A hang that has cleared may come back, and that is news again.
        self._raised -= {finding.key for finding in findings if finding.resolved}
        current = {finding.key: finding for finding in findings if not finding.resolved}
        fresh = [finding for key, finding in current.items() if key not in self._raised]
        self._raised.update(current)
        return fresh


def entry(finding: Finding, at_us: int) -> Alert:
    return Alert(at_us, finding.rule, finding.severity, finding.rank, finding.message)


def line(finding: Finding, *, name_rank: bool) -> str:
    """All on one line, so that it can be found in a log."""
    rank = f"rank {finding.rank}" if name_rank and finding.rank is not None else None
    place = ", ".join(filter(None, (rank, finding.where)))
    parts = (f"[{finding.rule}]", finding.message, place and f"({place})", finding.advice)
    return " ".join(filter(None, parts))
