"""Two runs side by side: what ``steptop compare --json`` prints. docs/reports.md lists the keys."""

from __future__ import annotations

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import get_args

from steptop.analysis.report import Report, phase_order, report
from steptop.analysis.state import JobState, Kind, LoopState, RankState
from steptop.analysis.units import counted
from steptop.wire import phases
from steptop.wire.entries import Loader

BETWEEN_PASSES = "between passes"
FEWEST_STEPS = 6  # below this, the spread of the steps says nothing about noise
BLOCKS = 12
STANDARD_ERRORS = 2.5
LEAST_NOISE = 0.02  # two runs differ by this much even if each is steady
LONE_PASS_ERROR = 0.25  # of a start-up and teardown that were seen only once
_RANK_SETTINGS = ("device", "device_name", "timing", "world_size", "threads", "python", "torch")


class Incomparable(ValueError):
    """The text is one line for the user."""


@dataclass(frozen=True)
class Pace:
    """The longest loop of one kind, as a mean over the ranks."""

    rank: RankState  # the first that has such a loop
    loop: LoopState
    step_s: dict[str, float]  # by phase
    samples: float | None  # in a step of the whole job
    error: float | None  # the standard error of the total, as a share of it

    @property
    def total_s(self) -> float:
        return sum(self.step_s.values())


def compare(before: Sequence[JobState], after: Sequence[JobState]) -> Report:
    """The first of ``loops`` decides the verdict: training, if both runs have any."""
    runs = {"before": report(before), "after": report(after)}
    old, new = _paces(before), _paces(after)
    for label, paces in (("before", old), ("after", new)):
        if not paces:
            raise Incomparable(f"{runs[label]['name'] or label} has no loop of two steps or more")
    kinds = [kind for kind in old if kind in new]
    if not kinds:
        one, other = " and ".join(old), " and ".join(new)
        raise Incomparable(f"the first run has only {one} loops, and the second only {other}")

    loops = [_loop(kind, old[kind], new[kind]) for kind in kinds]
    old_main, new_main = old[kinds[0]], new[kinds[0]]
    was, now = _settings(runs["before"], old_main), _settings(runs["after"], new_main)
    keys = ("id", "name", "status", "exit_code", "duration_s")
    return {
        **{label: {key: run[key] for key in keys} for label, run in runs.items()},
        **{key: loops[0][key] for key in ("verdict", "slowdown", "speedup", "noise")},
        "loops": loops,
        "findings": _findings(runs["before"]["findings"], runs["after"]["findings"]),
        "settings": {
            key: {"before": was[key], "after": now[key]} for key in was if was[key] != now[key]
        },
        "notes": list(_notes(runs, old, new, kinds[0])),
    }


def is_slower(comparison: Report, allowed_percent: float) -> bool:
    """By more than is allowed, and not by so little that noise would explain it."""
    too_slow = comparison["slowdown"] * 100 > allowed_percent
    return bool(too_slow and comparison["verdict"] != "within noise")


def _paces(hosts: Sequence[JobState]) -> dict[Kind, Pace]:
    ranks = [rank for host in hosts for rank in host.ranks.values()]
    ranks.sort(key=lambda rank: rank.info.rank)
    paces = {}
    for kind in get_args(Kind):
        found = [(rank, loop) for rank in ranks if (loop := _longest(rank, kind))]
        if found:
            # A recording holds one host's ranks, and an evaluation may run on only one of them.
            workforce = len(found) * max(ranks[0].info.world_size / len(ranks), 1)
            paces[kind] = _pace(found, workforce)
    return paces


def _longest(rank: RankState, kind: Kind) -> LoopState | None:
    loops = [loop for loop in rank.loops.values() if loop.kind == kind and loop.step_times.total_us]
    return max(loops, key=lambda loop: loop.cost_us, default=None)


def _pace(found: list[tuple[RankState, LoopState]], workforce: float) -> Pace:
    each = [_step_s(loop) for _, loop in found]
    names = {name for one in each for name in one}
    step_s = {name: fmean(one.get(name, 0.0) for one in each) for name in names}
    sizes = [loop.samples / loop.steps for _, loop in found if loop.samples]
    rank, loop = found[0]
    return Pace(rank, loop, step_s, fmean(sizes) * workforce if sizes else None, _error(rank, loop))


def _step_s(loop: LoopState) -> dict[str, float]:
    """A step's share of everything in and between the loop's passes, but for the first step."""
    step_s = {}
    for name, times in loop.phases.items():
        if name in phases.NOT_STEP_TIME:
            step_s[name] = times.cost_us / loop.steps / 1e6
        else:
            first_us = loop.warmup[name].cost_us if name in loop.warmup else 0
            step_s[name] = (times.cost_us - first_us) / (loop.steps - 1) / 1e6
    # What lies between the passes of an evaluation is training.
    if loop.kind == "train" and (paused_us := _between_us(loop.paused_us)):
        step_s[BETWEEN_PASSES] = paused_us / loop.steps / 1e6
    return step_s


def _between_us(pause_us: dict[str, int]) -> int:
    return sum(time_us for name, time_us in pause_us.items() if name not in phases.LOADER)


def _error(rank: RankState, loop: LoopState) -> float | None:
    """From blocks of steps, since neighbours are slow together; and from pass to pass."""
    if loop.steps < FEWEST_STEPS or len(loop.history) < 2:
        return None
    count = min(BLOCKS, len(loop.history))
    edges = [len(loop.history) * number // count for number in range(count + 1)]
    blocks = [loop.history[edges[number] : edges[number + 1]] for number in range(count)]
    means_us = [
        sum(sum(one.cost_us.values()) for one in block) / sum(one.steps for one in block)
        for block in blocks
    ]
    # In logarithms, or one long stall would pass for so much noise that it excused itself.
    steps_error = stdev(math.log(max(mean_us, 1)) for mean_us in means_us) / math.sqrt(count)

    passes = [rank.passes[one] for one in loop.passes if one in rank.passes]
    around_us = [one.startup_us + one.teardown_us for one in passes]
    passes_error = LONE_PASS_ERROR
    if len(around_us) > 2 and any(around_us):
        spread = stdev(around_us) / fmean(around_us) / math.sqrt(len(around_us))
        passes_error = min(spread, LONE_PASS_ERROR)

    step_s = _step_s(loop)
    around_s = step_s.get(phases.STARTUP, 0.0) + step_s.get(phases.TEARDOWN, 0.0)
    around = around_s / sum(step_s.values())
    return math.hypot(steps_error * (1 - around), passes_error * around)


def _loop(kind: Kind, old: Pace, new: Pace) -> Report:
    per_sample = old.samples and new.samples and not math.isclose(old.samples, new.samples)
    old_units, new_units = ((one.samples or 1) if per_sample else 1 for one in (old, new))
    ratio = (new.total_s / new_units) / (old.total_s / old_units)
    noise, verdict = None, "slower" if ratio > 1 else "faster"
    if old.error is not None and new.error is not None:
        noise = max(math.expm1(STANDARD_ERRORS * math.hypot(old.error, new.error)), LEAST_NOISE)
    if max(ratio, 1 / ratio) - 1 <= (noise or LEAST_NOISE):
        verdict = "within noise"
    names = sorted({*old.step_s, *new.step_s}, key=lambda name: (_order(name), name))
    return {
        "kind": kind,
        "verdict": verdict,
        "slowdown": ratio - 1,
        "speedup": 1 / ratio,
        "noise": noise,
        "per": "sample" if per_sample else "step",
        "before": _side(old, old_units),
        "after": _side(new, new_units),
        "phases": {
            name: {
                "before_s": old.step_s.get(name, 0.0) / old_units,
                "after_s": new.step_s.get(name, 0.0) / new_units,
            }
            for name in names
        },
    }


def _order(name: str) -> float:
    return math.inf if name == BETWEEN_PASSES else phase_order(name)


def _side(pace: Pace, units: float) -> Report:
    return {
        "steps": pace.loop.steps,
        "passes": pace.loop.pass_count,
        "samples_per_s": pace.samples and pace.samples / pace.total_s,
        "steps_per_s": 1 / pace.total_s,
        "total_s": pace.total_s / units,
        "estimated": bool(pace.loop.estimated_steps),
    }


def _findings(before: list[Report], after: list[Report]) -> Report:
    """Matched by rule alone, because a fix moves the lines below it."""
    gone, _ = _unmatched(before, after)
    new, stayed = _unmatched(after, before)
    return {"gone": gone, "new": new, "stayed": stayed}


def _unmatched(findings: list[Report], others: list[Report]) -> tuple[list[Report], list[Report]]:
    """Those without a counterpart, and the rest."""
    left = Counter(found["rule"] for found in others)
    alone: list[Report] = []
    matched: list[Report] = []
    for found in findings:
        (matched if left[found["rule"]] > 0 else alone).append(found)
        left[found["rule"]] -= 1
    return alone, matched


def _settings(run: Report, pace: Pace) -> Report:
    passes = (pace.rank.passes.get(one) for one in reversed(pace.loop.passes))
    loader = next((one.loader for one in passes if one and one.loader), None)
    return {
        "command": shlex.join(run["command"] or ()),
        **{key: run["hosts"][0][key] for key in ("host", "cores")},
        **{key: getattr(pace.rank.info, key) for key in _RANK_SETTINGS},
        "dataset": pace.loop.dataset,
        **{key: getattr(loader, key, None) for key in Loader.__struct_fields__},
    }


def _notes(
    runs: dict[str, Report], old: dict[Kind, Pace], new: dict[Kind, Pace], main: Kind
) -> Iterator[str]:
    for (label, run), paces, others in zip(runs.items(), (old, new), (new, old), strict=True):
        if run["status"] != "finished":
            yield f"The run {label} has not finished cleanly: its status is {run['status']}."
        for kind in paces:
            if kind not in others:
                yield f"Only the run {label} has a loop of kind {kind}."
    alike = [one for one in new[main].rank.loops.values() if one.kind == main and one.steps > 1]
    if len(alike) > 1:
        yield f"Of {len(alike)} {main} loops, only the longest is compared."
    if not (old[main].samples and new[main].samples):
        yield "The batch size is unknown, so a step is taken to do the same work in both runs."
    passes = [paces[main].loop.pass_count for paces in (old, new)]
    if passes[0] != passes[1]:
        yield (
            f"The runs made {passes[0]:,} and {counted(passes[1], 'pass', 'passes')}, "
            "so what happens only once weighs differently in them."
        )
