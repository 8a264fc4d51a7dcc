"""Sets two runs side by side, and judges whether they differ by more than noise."""

from __future__ import annotations

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import fmean, median, stdev
from typing import get_args

from steptop.diagnosis.finding import Finding
from steptop.model import metrics
from steptop.model.job import Job
from steptop.model.state import HostState, LoopKind, LoopState, RankState
from steptop.model.stats import Series
from steptop.model.steps import between_passes_us, interruptions_us
from steptop.protocol import phases
from steptop.protocol.entries import Loader
from steptop.reports import arguments
from steptop.reports.comparison import ComparedRun, Comparison, LoopChange, LoopSpeed, PhaseChange
from steptop.reports.report import build_report
from steptop.reports.schema import Report
from steptop.units import counted

INSIDE_PASSES = "eval and saves"
BETWEEN_PASSES = "between passes"  # a key of the JSON
FEWEST_STEPS = 6  # below this, the spread of the steps says nothing about noise
BLOCKS = 12
STANDARD_ERRORS = 2.5
LEAST_NOISE = 0.02  # two runs differ by this much even if each is steady
LONE_PASS_ERROR = 0.25  # of a start-up and teardown that were seen only once
LEAST_LOOP_SHARE = 0.1  # of the longest loop of its kind; a briefer one is not compared
LEAST_LOAD = 0.1  # cores; a smaller difference between the machines' loads is ignored
MOST_LOAD = 0.9
FULL_MACHINE = 0.9
_RANK_SETTINGS = ("device", "device_name", "timing", "world_size", "threads", "python", "torch")


class Incomparable(ValueError):
    """The text is one line for the user."""


@dataclass(frozen=True)
class MachineLoad:
    """The mean load on a run's host while it stepped, in cores."""

    waiting: float  # the job's threads that waited for a core
    others: float | None  # other programs


@dataclass(frozen=True)
class Throughput:
    """A loop, as a mean over the ranks."""

    rank: RankState  # the first that has such a loop
    loop: LoopState
    where: str | None
    step_s: dict[str, float]  # by phase
    samples: float | None  # in a step of the whole job
    error: float | None  # the standard error of the total, as a share of it
    load: MachineLoad | None

    @property
    def total_s(self) -> float:
        return sum(self.step_s.values())


def compare(
    before: Job, after: Job, names: Sequence[str] = ("the run before", "the run after")
) -> Comparison:
    """The first of ``loops`` decides the verdict: training, if both have any, and a slower one."""
    runs = {"before": build_report(before), "after": build_report(after)}
    old, new = _paces(before), _paces(after)
    for label, paces in (("before", old), ("after", new)):
        if not paces:
            raise Incomparable(f"{runs[label].name or label} has no loop of two steps or more")
    kinds = [kind for kind in old if kind in new]
    if not kinds:
        first, second = " and ".join(old), " and ".join(new)
        raise Incomparable(f"the first run has only {first} loops, and the second only {second}")

    pairs = {kind: _pairs(old[kind], new[kind]) for kind in kinds}
    loops = [_loop(kind, *pair) for kind in kinds for pair in pairs[kind]]
    loops.sort(key=lambda loop: (kinds.index(loop.kind), loop.verdict != "slower"))
    old_main, new_main = pairs[kinds[0]][0]
    was, now = _settings(runs["before"], old_main), _settings(runs["after"], new_main)
    old_words, new_words = arguments.differing([run.command or () for run in runs.values()])
    reasons = list(_not_comparable(dict(zip(names, runs.values(), strict=True))))
    return Comparison(
        before=compared_run(runs["before"]),
        after=compared_run(runs["after"]),
        **{key: getattr(loops[0], key) for key in ("slowdown", "speedup", "noise", "load")},
        verdict="not comparable" if reasons else loops[0].verdict,
        not_comparable=reasons,
        loops=loops,
        findings=_findings(runs["before"], runs["after"]),
        settings={
            key: {"before": was[key], "after": now[key]} for key in was if was[key] != now[key]
        },
        notes=list(_notes(runs, old, new, kinds[0])),
        arguments={key: {"before": old_words[key], "after": new_words[key]} for key in old_words},
    )


def compared_run(run: Report) -> ComparedRun:
    logged = {name: values.last for rank in run.ranks[:1] for name, values in rank.logged.items()}
    return ComparedRun(run.id, run.name, run.status, run.exit_code, run.duration_s, logged)


def _paces(job: Job) -> dict[LoopKind, list[Throughput]]:
    """The loops of each kind, in the order in which they began."""
    ranks = job.ranks
    paces: dict[LoopKind, list[Throughput]] = {}
    for kind in get_args(LoopKind):
        for nth in zip_longest(*(_loops_of(rank, kind) for _, rank in ranks)):
            found = [(*pair, loop) for pair, loop in zip(ranks, nth, strict=True) if loop]
            # A recording holds one host's ranks, and an evaluation may run on only one of them.
            workforce = len(found) * max(ranks[0][1].info.world_size / len(ranks), 1)
            pace = _pace(found[0][0], [(rank, loop) for _, rank, loop in found], workforce)
            paces.setdefault(kind, []).append(pace)
    return paces


def _loops_of(rank: RankState, kind: LoopKind) -> list[LoopState]:
    return [loop for loop in rank.loops.values() if loop.kind == kind and loop.step_times.total_us]


def _pairs(old: list[Throughput], new: list[Throughput]) -> list[tuple[Throughput, Throughput]]:
    """Longest first. Loops are matched by their order, because an edit moves their lines."""
    if len(old) != len(new):
        old, new = ([max(paces, key=lambda pace: pace.loop.cost_us)] for paces in (old, new))

    def length_us(pair: tuple[Throughput, Throughput]) -> int:
        return max(pace.loop.cost_us for pace in pair)

    pairs = sorted(zip(old, new, strict=True), key=length_us, reverse=True)
    return [pair for pair in pairs if length_us(pair) >= LEAST_LOOP_SHARE * length_us(pairs[0])]


def _pace(
    host: HostState, found: list[tuple[RankState, LoopState]], workforce: float
) -> Throughput:
    each = [_step_s(rank, loop) for rank, loop in found]
    names = {name for costs_s in each for name in costs_s}
    step_s = {name: fmean(costs_s.get(name, 0.0) for costs_s in each) for name in names}
    sizes = [loop.samples / loop.steps for _, loop in found if loop.samples]
    rank, loop = found[0]
    samples = fmean(sizes) * workforce if sizes else None
    load = _load(host, since_us=rank.first_step_us or 0)
    return Throughput(rank, loop, host.where(loop.site), step_s, samples, _error(rank, loop), load)


def _step_s(rank: RankState, loop: LoopState) -> dict[str, float]:
    """The mean step, with its share of everything else in and between the loop's passes."""
    around_us = {name: t.cost_us for name, t in loop.phases.items() if name in phases.NOT_STEP_TIME}
    away_us = {INSIDE_PASSES: sum(interruptions_us(rank, loop).values())}
    away_us[BETWEEN_PASSES] = between_passes_us(loop)
    around_us |= {name: time_us for name, time_us in away_us.items() if time_us}
    step_us = metrics.step_costs_us(loop) | {n: us / loop.steps for n, us in around_us.items()}
    return {name: time_us / 1e6 for name, time_us in step_us.items()}


def _load(host: HostState, since_us: int) -> MachineLoad | None:
    names = ("cpu", "machine_cpu", "run_queue")
    job, machine, waiting = (host.series.get(name, Series()).mean(since_us) for name in names)
    others = None if job is None or machine is None else max(machine - job, 0)
    if waiting is None and others is not None and host.system and host.system.cores:
        # macOS does not say how long threads wait, but on a full machine they do.
        waiting = others if (machine or 0) >= FULL_MACHINE * host.system.cores else 0
    return None if waiting is None else MachineLoad(waiting, others)


def _load_factor(old: MachineLoad | None, new: MachineLoad | None) -> float:
    """The most by which other programs can have multiplied the ratio of the times.

    A job loses no more than the time that it waits for a core. It can crowd itself too, so only as
    much counts as the load of the other programs changed by.
    """
    if old is None or new is None:
        return 1.0
    change = new.waiting - old.waiting
    if old.others is not None and new.others is not None:
        change = median((change, new.others - old.others, 0))  # the smaller, if they agree in sign
    if abs(change) < LEAST_LOAD:
        return 1.0
    factor = 1 / (1 - min(abs(change), MOST_LOAD))
    return factor if change > 0 else 1 / factor


def _error(rank: RankState, loop: LoopState) -> float | None:
    """From blocks of steps, since neighbours are slow together; and from pass to pass."""
    if loop.steps < FEWEST_STEPS or len(loop.history) < 2:
        return None
    count = min(BLOCKS, len(loop.history))
    edges = [len(loop.history) * number // count for number in range(count + 1)]
    blocks = [loop.history[edges[number] : edges[number + 1]] for number in range(count)]
    means_us = [metrics.mean_step_us(block) for block in blocks]
    # In logarithms, or one long stall would pass for so much noise that it excused itself.
    steps_error = stdev(math.log(max(mean_us, 1)) for mean_us in means_us) / math.sqrt(count)

    around_us = [epoch.startup_us + epoch.teardown_us for epoch in metrics.passes_of(rank, loop)]
    passes_error = LONE_PASS_ERROR
    if len(around_us) > 2 and any(around_us):
        spread = stdev(around_us) / fmean(around_us) / math.sqrt(len(around_us))
        passes_error = min(spread, LONE_PASS_ERROR)

    step_s = _step_s(rank, loop)
    around_s = step_s.get(phases.STARTUP, 0.0) + step_s.get(phases.TEARDOWN, 0.0)
    around = around_s / sum(step_s.values())
    return math.hypot(steps_error * (1 - around), passes_error * around)


def _loop(kind: LoopKind, old: Throughput, new: Throughput) -> LoopChange:
    per, old_units, new_units = _unit_of_work(old, new)
    counted_work = not (old.samples and new.samples)
    ratio = (new.total_s / new_units) / (old.total_s / old_units)
    noise, verdict = None, "slower" if ratio > 1 else "faster"
    if old.error is not None and new.error is not None:
        noise = max(math.expm1(STANDARD_ERRORS * math.hypot(old.error, new.error)), LEAST_NOISE)
    load, spread = _load_factor(old.load, new.load), 1 + (noise or LEAST_NOISE)
    least, most = sorted((ratio, ratio / load))
    if least / spread <= 1 <= most * spread:
        verdict = "within noise"
    names = sorted({*old.step_s, *new.step_s}, key=lambda name: (_order(name), name))
    return LoopChange(
        kind=kind,
        where=new.where,
        verdict=verdict,
        slowdown=ratio - 1,
        speedup=1 / ratio,
        noise=noise,
        load=load,
        per=per,
        before=_side(old, old_units, counted_work),
        after=_side(new, new_units, counted_work),
        phases={
            name: PhaseChange(
                old.step_s.get(name, 0) / old_units, new.step_s.get(name, 0) / new_units
            )
            for name in names
        },
    )


def _unit_of_work(old: Throughput, new: Throughput) -> tuple[str, float, float]:
    """What is the same work in both runs, and how much of it a step of each does.

    Where samples are unknown that is an update, however many micro-batches it is cut into.
    """
    if old.samples and new.samples:
        same = math.isclose(old.samples, new.samples)
        return ("step", 1, 1) if same else ("sample", old.samples, new.samples)
    old_share, new_share = (pace.loop.optimizer_steps / pace.loop.steps for pace in (old, new))
    if old_share and new_share and not math.isclose(old_share, new_share):
        return "update", old_share, new_share
    return "step", 1, 1


def _order(name: str) -> float:
    return math.inf if name in (INSIDE_PASSES, BETWEEN_PASSES) else metrics.phase_order(name)


def _side(pace: Throughput, units: float, counted_work: bool) -> LoopSpeed:
    return LoopSpeed(
        steps=pace.loop.steps,
        passes=pace.loop.pass_count,
        samples_per_s=pace.samples and pace.samples / pace.total_s,
        steps_per_s=1 / pace.total_s,
        total_s=pace.total_s / units,
        estimated=bool(pace.loop.estimated_steps),
        steps_inferred=pace.loop.inferred,
        samples_inferred=pace.loop.samples_inferred,
        other_programs_cpu=pace.load.others if pace.load else None,
        work=round(pace.loop.steps * units) if counted_work else None,
    )


def _not_comparable(runs: dict[str, Report]) -> Iterator[str]:
    """Why the difference between the runs says nothing about a change to the code."""
    before, after = runs.values()
    if before.id and before.id == after.id:
        yield f"{' and '.join(runs)} are the same run"
    spoilt = {label: _not_finite(run) for label, run in runs.items()}
    for (label, run), other in zip(runs.items(), reversed(runs), strict=True):
        if run.stepped_aside:
            yield f"steptop did not watch {label} to its end"
        # A metric that is undefined in both runs does not change what either of them computes.
        names = (n for n in spoilt[label] if "loss" in n.lower() or n not in spoilt[other])
        if name := next(names, None):
            yield f"{name} ends as NaN or infinity in {label}"


def _not_finite(run: Report) -> list[str]:
    logged = (pair for rank in run.ranks for pair in rank.logged.items())
    return [name for name, values in logged if values.last is None]


def _findings(before: Report, after: Report) -> dict[str, list[Finding]]:
    """Matched by rule alone, because a fix moves the lines below it."""
    absent, _ = _unmatched(before.findings, after.findings)
    new, stayed = _unmatched(after.findings, before.findings)
    gone, not_judged = ([], absent) if after.not_judged else (absent, [])
    return {"gone": gone, "new": new, "stayed": stayed, "not_judged": not_judged}


def _unmatched(
    findings: list[Finding], others: list[Finding]
) -> tuple[list[Finding], list[Finding]]:
    """Those without a counterpart, and the rest."""
    left = Counter(found.rule for found in others)
    alone: list[Finding] = []
    matched: list[Finding] = []
    for found in findings:
        (matched if left[found.rule] > 0 else alone).append(found)
        left[found.rule] -= 1
    return alone, matched


def _settings(run: Report, pace: Throughput) -> dict[str, object]:
    loader = metrics.loader_of(pace.rank, pace.loop)
    return {
        "command": shlex.join(run.command or ()),
        **{key: getattr(run.hosts[0], key) for key in ("host", "cores")},
        **{key: getattr(pace.rank.info, key) for key in _RANK_SETTINGS},
        "dataset": pace.loop.dataset,
        **{key: getattr(loader, key, None) for key in Loader.__struct_fields__},
    }


def _notes(
    runs: dict[str, Report],
    old: dict[LoopKind, list[Throughput]],
    new: dict[LoopKind, list[Throughput]],
    main: LoopKind,
) -> Iterator[str]:
    for (label, run), paces, others in zip(runs.items(), (old, new), (new, old), strict=True):
        if run.is_trace:
            yield f"The run {label} is a trace, so its times include the profiler's overhead."
        elif run.status == "ended":
            yield f"The exit code of the run {label} is unknown."
        elif run.status != "finished":
            yield f"The run {label} has not finished cleanly: its status is {run.status}."
        for kind in paces:
            if kind not in others:
                yield f"Only the run {label} has a loop of kind {kind}."
    if len(old[main]) != len(new[main]):
        counts = f"{len(old[main])} and {len(new[main])}"
        yield f"The runs have {counts} {main} loops, so only the longest of each is compared."
    pair = _pairs(old[main], new[main])[0]
    if not all(pace.samples for pace in pair):
        unit = _unit_of_work(*pair)[0]
        yield f"The batch size is unknown, so each {unit} is taken to do the same work."
    passes = [pace.loop.pass_count for pace in pair]
    if passes[0] != passes[1]:
        yield (
            f"The runs made {passes[0]:,} and {counted(passes[1], 'epoch')}, "
            "so what happens only once weighs differently in them."
        )
