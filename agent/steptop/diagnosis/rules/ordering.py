"""Makes one finding of one cause, and puts causes ahead of their symptoms."""

from __future__ import annotations

from dataclasses import replace

from steptop import units
from steptop.diagnosis.finding import SEVERITIES, Finding
from steptop.diagnosis.rules.advice import sentences
from steptop.diagnosis.rules.base import RULES


def merge_ranks(findings: list[Finding]) -> list[Finding]:
    """The rank that loses most speaks for all that have the same finding."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.key, []).append(finding)
    merged = []
    for group in groups.values():
        worst = min(group, key=_importance)
        ranks = tuple(sorted({each.rank for each in group if each.rank is not None}))
        if len(ranks) > 1:
            also = f"Also on {units.counted(len(ranks) - 1, 'other rank')}."
            evidence = {**worst.evidence, "ranks": [*ranks]}
            worst = replace(worst, detail=sentences(worst.detail, also), evidence=evidence)
        merged.append(replace(worst, ranks=worst.ranks or ranks))
    return merged


def without_symptoms(findings: list[Finding]) -> list[Finding]:
    return [
        finding for finding in findings if not any(_replaces(other, finding) for other in findings)
    ]


def in_order(findings: list[Finding]) -> list[Finding]:
    waiting, ordered = sorted(findings, key=_importance), []

    def place(finding: Finding) -> None:
        waiting.remove(finding)
        while cause := next((other for other in waiting if _leads(other, finding)), None):
            place(cause)
        ordered.append(finding)

    while waiting:
        place(waiting[0])
    return ordered


def _importance(finding: Finding) -> tuple[int, bool, float, tuple[str, str]]:
    severity = -SEVERITIES.index(finding.severity)
    return severity, not finding.ongoing, -(finding.lost_s or 0), finding.key


def _is_symptom(cause: Finding, other: Finding) -> bool:
    rule = RULES[cause.rule]
    same_subject = other.subject == cause.subject and (other.in_model or not cause.in_model)
    is_explained = other.rule in rule.explains and same_subject
    return (is_explained or other.rule in rule.overrides) and not _outlived(cause, other)


def _outlived(cause: Finding, other: Finding) -> bool:
    return cause.resolved and not other.resolved


def _replaces(cause: Finding, other: Finding) -> bool:
    if not _is_symptom(cause, other):
        return False
    return cause.lost_s is None or other.lost_s is None or 2 * cause.lost_s >= other.lost_s


def _leads(cause: Finding, other: Finding) -> bool:
    precedes = other.rule in RULES[cause.rule].precedes and not _outlived(cause, other)
    return precedes or _is_symptom(cause, other)
