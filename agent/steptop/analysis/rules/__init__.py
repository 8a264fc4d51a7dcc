"""The rules: pure functions from the state of a job's hosts to findings."""

from __future__ import annotations

from collections.abc import Sequence

from steptop.analysis.finding import Finding
from steptop.analysis.state import JobState


def diagnose(hosts: Sequence[JobState]) -> list[Finding]:
    """Most important first, a cause ahead of its symptoms."""
    return []
