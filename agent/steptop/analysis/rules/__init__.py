"""The rules: pure functions from the state of a job's hosts to findings."""

from __future__ import annotations

from collections.abc import Sequence

from steptop.analysis.finding import Finding
from steptop.analysis.rules import (  # noqa: F401 - importing a family registers its rules
    device,
    failures,
    growth,
    host,
    lines,
    ordering,
    passes,
    ranks,
    slowdown,
    supply,
    workers,
)
from steptop.analysis.rules.base import RULES
from steptop.analysis.rules.case import Case
from steptop.analysis.state import JobState
from steptop.wire.entries import Settings

__all__ = ["RULES", "diagnose", "explain"]


def diagnose(hosts: Sequence[JobState]) -> list[Finding]:
    """Most important first, a cause ahead of its symptoms. Follows the run's own settings."""
    recorded = (job.info.settings for job in hosts if job.info and job.info.settings)
    settings = next(recorded, Settings())
    limits = {name: one.threshold.default for name, one in RULES.items() if one.threshold}
    limits.update(settings.thresholds)

    peers: list[Case] = []
    firsts: list[Case] = []
    for job in hosts:
        local = [Case(job, job.ranks[number], peers, limits) for number in sorted(job.ranks)]
        peers += local
        firsts += local[:1]
    cases = {"rank": peers, "host": firsts, "job": firsts[:1]}
    found = [f for one in RULES.values() for case in cases[one.per] for f in one.check(case)]
    # An ignored cause still accounts for its symptoms, whose advice would be wrong.
    causes = ordering.without_symptoms(ordering.merge_ranks(found))
    return ordering.in_order([one for one in causes if one.rule not in settings.ignore])


def explain(rule: str) -> str:
    """A rule's entry in the manual: plain paragraphs, a blank line apart. Empty if unknown."""
    return RULES[rule].manual if rule in RULES else ""
