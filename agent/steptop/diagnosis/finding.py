"""What a rule has to say: a headline, the evidence, and what to do."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # mildest first
Unit = Literal["seconds", "bytes", "share"]


@dataclass(frozen=True)
class StackEntry:
    """One call in a stack."""

    path: str
    line: int
    function: str
    text: str = ""
    whose: str = ""  # "rank 1, step 61", where a finding holds several stacks

    def __str__(self) -> str:
        parts = (self.whose, f"{self.path}:{self.line} in {self.function}", self.text)
        return ": ".join(filter(None, parts))


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a job, with its evidence and advice."""

    rule: str
    severity: Severity
    headline: str  # what happened, with the time lost, in one sentence
    advice: str
    detail: str = ""  # follows the headline where there is room
    rank: int | None = None  # where several ranks have it, the worst
    where: str | None = None  # path:line
    lost_s: float | None = None
    share: float | None = None  # of the run
    cause: str = ""  # one sentence on why
    change: str | None = None  # code to paste, which leaves the job's results as they were
    catch: str | None = None  # what the advice costs or risks; shown wherever the advice is
    predicted_speedup: float | None = None
    condition: str = ""  # of that speed-up: "with 8 workers", "if this line took no time"
    next_bottleneck: str | None = None  # the phase that would lead after the change
    evidence: dict[str, object] = field(default_factory=dict)  # fit for JSON
    units: dict[str, Unit] = field(default_factory=dict)  # of the evidence that has one
    frames: tuple[StackEntry, ...] = ()  # outermost first
    ongoing: bool = False  # a stall that lasts right now
    resolved: bool = False  # a hang that has cleared: kept for the report, no longer an alarm
    subject: str = ""  # tells apart findings of one rule; the same on every rank and host
    in_model: bool = False  # of a line, since a helper may be slow both there and outside
    ranks: tuple[int, ...] = ()  # all that have it

    @property
    def key(self) -> tuple[str, str]:
        """The same for as long as the cause is the same, so that it alerts once."""
        return self.rule, self.subject + " in the model" * self.in_model

    @property
    def message(self) -> str:
        return f"{self.headline} {self.detail}".rstrip()

    def as_dict(self) -> dict[str, Any]:
        """Its keys in a report, as plain values."""
        own = {k: v for k, v in asdict(self).items() if k not in ("subject", "in_model", "detail")}
        return {**own, "message": self.message, "stack": [str(frame) for frame in self.frames]}
