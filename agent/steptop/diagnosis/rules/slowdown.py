"""Steps that get slower as the run goes on."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from statistics import median_low

from steptop import units
from steptop.diagnosis import predict
from steptop.diagnosis.finding import Finding
from steptop.diagnosis.rules.base import Threshold, rule
from steptop.diagnosis.rules.context import RuleContext
from steptop.diagnosis.rules.evidence import seconds
from steptop.model.state import Bucket, LoopState
from steptop.protocol import phases

PARTS = 5
FEWEST_BUCKETS = 6 * PARTS
SHORTEST_US = 5_000_000
LASTING_US = 120_000_000
LARGEST_JUMP = 0.7  # of the rise, from one part to the next: more is a sudden drop in speed
ONE_PHASE = 0.85  # of the rise
CONTENDED = 0.15  # time waiting for a core, over time on one


@rule(
    "slowdown",
    Threshold(0.25, "share", "of a recent step spent beyond what an early step took"),
    explains=("slow-code",),
)
def slowdown(case: RuleContext) -> Iterator[Finding]:
    """Steps take longer than they did. The finding names the phase that grew most, and the line
    where that is your own code. Something that grows with every step is the usual cause: a list
    that is summed or concatenated, or a graph that is kept alive.

    It is reported, by default, when recent steps take a third longer than early ones and each fifth
    of the run was slower than the one before. A sudden drop in speed counts once it has lasted two
    minutes, and one that has passed does not. Where the job had to wait for cores, a slowdown that
    is spread over the phases is put down to the machine, and not reported. Otherwise the advice
    names the machine as a possible cause, since a shared host can slow down unseen.
    """
    for loop in case.costed_loops:
        history = loop.history
        if len(history) < FEWEST_BUCKETS or loop.last_step_us - history[0].at_us < SHORTEST_US:
            continue
        size = len(history) // PARTS
        parts = [history[n * size : (n + 1) * size] for n in range(PARTS - 1)] + [history[-size:]]
        first_us, last_us = _step_us(parts[0]), _step_us(parts[-1])
        rise_us = last_us - first_us
        if rise_us <= case.limits["slowdown"] * last_us or _batch(parts[-1]) > 1.1 * _batch(
            parts[0]
        ):
            continue
        levels_us = [first_us, *(_step_us(part) for part in parts[1:-1]), last_us]
        steady = all(0.05 <= (b - a) / rise_us <= LARGEST_JUMP for a, b in pairwise(levels_us))
        slow_us = _slow_for_us(history, first_us + rise_us / 2, size // 3)
        if not slow_us:  # it has passed
            continue
        lasting = slow_us >= LASTING_US
        rises_us = {p: _step_us(parts[-1], p) - _step_us(parts[0], p) for p in loop.phases}
        phase = max(rises_us, key=rises_us.__getitem__)
        is_spread = rises_us[phase] < ONE_PHASE * rise_us
        if loop.load.queued > CONTENDED * loop.load.job:
            counts = steady and not is_spread
        else:
            counts = steady or lasting
        lost_us = sum(max(0.0, level - first_us) for level in levels_us) * loop.steps / PARTS
        if counts and case.matters(lost_us, 0, case.limits["slowdown"]):
            site = _growing_line(parts[0], parts[-1], rise_us) if phase == phases.OTHER else 0
            yield _slowdown(case, loop, phase, site, (first_us, last_us), lost_us, is_spread)


def _step_us(part: list[Bucket], phase: str | None = None) -> float:
    if phase is None:
        return median_low(sum(bucket.cost_us.values()) / bucket.steps for bucket in part)
    return median_low(bucket.cost_us.get(phase, 0) / bucket.steps for bucket in part)


def _slow_for_us(history: list[Bucket], level_us: float, size: int) -> int:
    """The cost of the latest steps, back to when they were last quicker than that level."""
    end = len(history)
    while end >= size and _step_us(history[end - size : end]) > level_us:
        end -= size
    return sum(sum(bucket.cost_us.values()) for bucket in history[end:])


def _batch(part: list[Bucket]) -> float:
    return median_low(bucket.samples / bucket.steps for bucket in part)


def _growing_line(first: list[Bucket], last: list[Bucket], rise_us: float) -> int:
    rises_us: dict[int, float] = {}
    for sign, part in ((-1, first), (1, last)):
        steps = sum(bucket.steps for bucket in part)
        for bucket in part:
            for site, cost_us in bucket.lines_us.items():
                rises_us[site] = rises_us.get(site, 0) + sign * cost_us / steps
    site = max(rises_us, key=rises_us.__getitem__, default=0)
    return site if site and 3 * rises_us[site] >= rise_us else 0


def _slowdown(
    case: RuleContext,
    loop: LoopState,
    phase: str,
    site: int,
    ends_us: tuple[float, float],
    lost_us: float,
    is_spread: bool,
) -> Finding:
    first, last = (units.duration_us(step_us) for step_us in ends_us)
    catch = None
    if phase == phases.DATA:
        advice = (
            "Look for a dataset that grows or seeks from its start, or storage that slows down."
        )
    elif phase in phases.MODEL:
        advice = (
            "Look for inputs that get longer, state that is carried between steps without "
            ".detach(), or hooks that are registered again and again."
        )
        catch = "Gradients stop at a .detach(), so add one only where they are not meant to flow."
    else:
        advice = (
            "Look for something that grows with each step, such as a list that is gone through."
        )
    if is_spread:
        advice += " Several phases slowed, so it may be the machine: heat, or a shared host."
    place = "your own code" if phase == phases.OTHER else phase
    return case.finding(
        f"Steps have slowed from {first} to {last}, which has cost {case.loss(lost_us, loop)}.",
        advice,
        site=site or loop.site,
        lost_us=lost_us,
        gain=predict.gain_from_shorter_steps(case.rank, loop, phase, lost_us) if site else None,
        condition="if steps stayed as quick as the first ones",
        catch=catch,
        cause=f"Most of the rise is in {f'`{case.code(site)}`' if case.code(site) else place}.",
        evidence={
            "phase": phase,
            "first_step_s": seconds(ends_us[0]),
            "last_step_s": seconds(ends_us[1]),
        },
    )
