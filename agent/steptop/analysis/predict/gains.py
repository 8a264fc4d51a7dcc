"""Turns time saved into a speed-up. Speed-ups leave out setup, which no advice changes."""

from __future__ import annotations

from dataclasses import dataclass

from steptop.analysis.state import LoopState, RankState
from steptop.analysis.utilization import utilization
from steptop.wire import phases

SMALLEST_SPEEDUP = 1.03
FEWEST_STEPS = 5
_NOT_WORK = frozenset({phases.SETUP, phases.IDLE, phases.UNKNOWN})


@dataclass(frozen=True)
class Gain:
    speedup: float
    next_bottleneck: str  # the phase that would then cost most


@dataclass(frozen=True)
class Ceiling:
    """A loop's speed if the device (on the CPU: the model) never waited."""

    speedup: float
    step_s: float
    samples_per_s: float | None


def work_us(rank: RankState) -> int:
    """The run so far, without setup and idle time."""
    return sum(times.cost_us for name, times in rank.phases.items() if name not in _NOT_WORK)


def steady_us(loop: LoopState, phase: str | None = None) -> int:
    """The cost of one phase, or of whole steps, after the first step."""
    if phase is None:
        return sum(steady_us(loop, name) for name in loop.phases.keys() - phases.NOT_STEP_TIME)
    total, first = loop.phases.get(phase), loop.warmup.get(phase)
    return (total.cost_us if total else 0) - (first.cost_us if first else 0)


def gain_from_saving(rank: RankState, saved_us: dict[str, float]) -> Gain | None:
    """The gain from taking that much cost out of each of these phases. Less than 0 adds some."""
    before = {name: t.cost_us for name, t in rank.phases.items() if name not in _NOT_WORK}
    after = {n: max(0.0, before.get(n, 0) - saved_us.get(n, 0)) for n in (*before, *saved_us)}
    left_us = sum(after.values())
    if left_us <= 0 or sum(before.values()) < SMALLEST_SPEEDUP * left_us:
        return None
    return Gain(round(sum(before.values()) / left_us, 2), max(after, key=after.__getitem__))


def costs_known(rank: RankState, loop: LoopState) -> bool:
    """False where a device was not timed, so that costs only repeat the host's clock."""
    untimed = rank.info.timing == "untimed" or 2 * loop.host_only_steps > loop.steps
    return rank.info.device == "cpu" or not untimed


def ceiling(rank: RankState, loop: LoopState | None = None) -> Ceiling | None:
    """For that loop, or else for the rank's costliest."""
    loop = loop or max(rank.loops.values(), key=lambda one: one.cost_us, default=None)
    if loop is None or loop.kind == "load" or loop.steps < FEWEST_STEPS or loop.cost_us <= 0:
        return None
    if rank.info.device == "cpu":
        if phases.FORWARD not in loop.phases and phases.COMPILED not in loop.phases:
            return None  # the model's own work is somewhere in `other`
        model_us = sum(t.cost_us for name, t in loop.phases.items() if name in phases.MODEL)
        busy: float | None = model_us / loop.cost_us
    else:
        used = utilization(loop.busy) if costs_known(rank, loop) else None
        busy = used.estimate if used and not rank.info.other_devices else None
    if not busy:
        return None
    busy_s = min(busy, 1.0) * loop.cost_us / 1e6
    rate = loop.samples / busy_s if loop.samples else None
    return Ceiling(max(1.0, 1 / busy), busy_s / loop.steps, rate)
