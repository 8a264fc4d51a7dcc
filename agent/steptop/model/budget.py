"""Where the whole run's time went, and what it trained on meanwhile."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, dataclass

from steptop.model.job import Job
from steptop.model.metrics import latest_pass, per_second, tokens
from steptop.model.state import HostState, LoopKind, LoopState, RankState, Times
from steptop.protocol import phases


@dataclass(frozen=True)
class RunBudget:
    """The parts of a run's duration."""

    setup_s: float
    train_s: float = 0.0
    eval_s: float = 0.0
    load_s: float = 0.0
    checkpoint_s: float = 0.0
    other_s: float = 0.0
    idle_s: float = 0.0

    def named(self) -> dict[str, float]:
        names = ("setup", "training", "evaluation", "loading", "saving", "other", "idle")
        return dict(zip(names, astuple(self), strict=True))


def budget(host: HostState, rank: RankState | None, duration_us: int) -> RunBudget:
    """By one rank. What that has not booked is setup until its first step, and then other."""
    if rank is None:
        return RunBudget(duration_us / 1e6)
    setup_us = rank.began_us + _cost_us(rank.phases, phases.SETUP)
    loops_us = [loops_time_us(rank, kind) for kind in ("train", "eval", "load")]
    saving_us, idle_us = (_cost_us(rank.phases, name) for name in (phases.CHECKPOINT, phases.IDLE))
    rest_us = duration_us - setup_us - sum(loops_us) - saving_us - idle_us
    if not rank.steps and not host.ended:
        setup_us, rest_us = setup_us + rest_us, 0
    parts_us = (setup_us, *loops_us, saving_us, max(rest_us, 0), idle_us)
    return RunBudget(*(part_us / 1e6 for part_us in parts_us))


def job_budget(job: Job) -> RunBudget | None:
    if not job:
        return None
    host, rank = job.ranks[0] if job.ranks else (job[0], None)
    return budget(host, rank, max(each.now_us for each in job))


def loops_time_us(rank: RankState, kind: LoopKind | str) -> int:
    """Without saving, which has its own part."""
    apart = (phases.CHECKPOINT, phases.SETUP)
    return sum(
        loop.cost_us - sum(_cost_us(loop.phases, name) for name in apart)
        for loop in rank.loops.values()
        if loop.kind == kind
    )


def samples_per_s(job: Job) -> float | None:
    return _rate([rank for _, rank in job.ranks], lambda loop: loop.samples)


def are_samples_inferred(job: Job) -> bool:
    loops = (loop for _, rank in job.ranks for loop in rank.loops.values())
    return any(loop.samples_inferred for loop in loops if loop.kind == "train" and loop.samples)


def tokens_per_s(job: Job) -> float | None:
    return _rate([rank for _, rank in job.ranks], tokens)


def rank_tokens_per_s(rank: RankState) -> float | None:
    return _rate([rank], tokens)


def _rate(ranks: list[RankState], amount: Callable[[LoopState], int | None]) -> float | None:
    """What all ranks trained on, over the time from the first loop's start to the last's end."""
    total = span_us = 0
    for rank in ranks:
        # A look at one batch belongs to the setup.
        loops = [each for each in rank.loops.values() if each.steps > (each.kind != "train")]
        total += sum(amount(loop) or 0 for loop in loops if loop.kind == "train")
        if loops:
            end_us = max(_ended_us(rank, loop) for loop in loops)
            span_us = max(span_us, end_us - min(map(_began_us, loops)))
    return per_second(total, span_us)


def _ended_us(rank: RankState, loop: LoopState) -> int:
    """An iterator that is not used up may live on long after its loop."""
    last = latest_pass(rank, loop)
    return max(loop.last_step_us, (last and last.exhausted and last.ended_us) or 0)


def _began_us(loop: LoopState) -> int:
    warmup_us = sum(times.host_us for times in loop.warmup.values())
    if loop.began_us is not None:
        return loop.began_us
    # An earlier release did not keep it.
    return (loop.history[0].at_us if loop.history else loop.last_step_us) - warmup_us


def overhead_s(rank: RankState) -> float | None:
    """steptop's own work in the process, and what its waits for the device have cost."""
    if rank.own_us is None:
        return None
    return (rank.own_us + _cost_us(rank.phases, phases.PROBE)) / 1e6


def job_overhead_s(job: Job) -> float | None:
    """Ranks run side by side, so the dearest one counts."""
    each = (overhead_s(rank) for _, rank in job.ranks)
    return max((time_s for time_s in each if time_s is not None), default=None)


def _cost_us(times: dict[str, Times], phase: str) -> int:
    return times[phase].cost_us if phase in times else 0
