"""A comparison's structs. Their fields are the keys of ``compare --json``, in docs/reports.md."""

from __future__ import annotations

from msgspec import Struct

from steptop.diagnosis.finding import Finding
from steptop.model.state import LoopKind
from steptop.units import DASH


class ComparedRun(Struct):
    """Which run it was, and how it ended."""

    id: str | None
    name: str | None
    status: str
    exit_code: int | None
    duration_s: float | None
    logged: dict[str, float | None]  # the first rank's last values; None if one is not finite

    def last_logged(self, name: str) -> str:
        if name not in self.logged:
            return DASH
        return "not finite" if self.logged[name] is None else f"{self.logged[name]:.4g}"


class LoopSpeed(Struct):
    """One loop in one of the runs."""

    steps: int
    passes: int
    samples_per_s: float | None
    steps_per_s: float
    total_s: float
    estimated: bool
    steps_inferred: bool
    samples_inferred: bool
    other_programs_cpu: float | None
    work: int | None  # steps or updates in all, where samples are unknown


class PhaseChange(Struct):
    """A phase's cost for one step, sample or update, in both runs."""

    before_s: float
    after_s: float


class LoopChange(Struct):
    """One loop in both runs."""

    kind: LoopKind
    where: str | None
    verdict: str
    slowdown: float
    speedup: float
    noise: float | None
    load: float
    per: str
    before: LoopSpeed
    after: LoopSpeed
    phases: dict[str, PhaseChange]


class Comparison(Struct):
    """Two runs. The verdict and its figures are those of the first of ``loops``."""

    before: ComparedRun
    after: ComparedRun
    slowdown: float
    speedup: float
    noise: float | None
    load: float
    verdict: str
    not_comparable: list[str]
    loops: list[LoopChange]
    findings: dict[str, list[Finding]]  # gone, new, stayed, not_judged
    settings: dict[str, dict[str, object]]  # each that differs: before, after
    notes: list[str]
    arguments: dict[str, dict[str, object]]  # of the command, in the same form
