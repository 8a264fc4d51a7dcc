"""The whole run: its ranks, its time outside the loops, and its hardware."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from steptop.protocol import phases
from steptop.reports.document import Block, Heading, Table
from steptop.reports.schema import RankReport, Report, cost_s
from steptop.reports.sections.loop import NOTABLE_SHARE, lines_table
from steptop.units import (
    DASH,
    about,
    counted,
    duration,
    number,
    share,
    size,
)

SHOWN_NAMES = 12
_RANK_PHASES = (phases.DATA, phases.FORWARD, phases.BACKWARD, phases.COMMUNICATION, phases.OTHER)
_RANK_HEADINGS = ["comm." if name == phases.COMMUNICATION else name for name in _RANK_PHASES]


def ranks(run: Report) -> Iterator[Block]:
    if len(run.ranks) < 2:
        return
    one = run.member
    title = "Ranks" if one == "rank" else "Separate processes"
    yield Heading(f"{title} (the details below are {one} {run.ranks[0].rank}'s)")
    rows = []
    for rank in run.ranks:
        loop = next((loop for loop in rank.loops if loop.main), None)
        figures = [DASH] * (2 + len(_RANK_PHASES))
        if loop and loop.steps:
            each = (loop.phase_step_s.get(name, 0) for name in _RANK_PHASES)
            figures = [about(number(loop.steps), loop.steps_inferred), duration(loop.step_s.mean)]
            figures += [loop.mark + duration(time_s) for time_s in each]
        rows.append([str(rank.rank), rank.host or DASH, rank.device, *figures])
    yield Table([one, "host", "device", "steps", "step", *_RANK_HEADINGS], rows, (0, 1, 2))


def time_spent(run: Report, rank: RankReport) -> Iterator[Block]:
    """The parts add up to the run's duration."""
    wall_s, unaccounted_s, parts = rank.wall_s, rank.unaccounted_s, run.budget
    setup_s, idle_s = (cost_s(rank, name) for name in (phases.SETUP, phases.IDLE))
    least_s = wall_s / 1000
    named = parts.named() if parts else {}
    total_s = sum(named.values())
    spent = [
        f"{duration(time_s)} {name} ({share(time_s / total_s)})"
        for name, time_s in named.items()
        if time_s > least_s
    ]
    yield f"{', '.join(spent) or 'No time has been accounted for yet'}."
    unwatched_s = (run.duration_s or 0) - wall_s
    if run.stepped_aside or run.status in ("killed", "truncated"):
        yield f"{duration(unwatched_s)} of that were not watched."
    if unaccounted_s > least_s:
        yield f"{duration(unaccounted_s)} of that are unaccounted for."
    if -unaccounted_s > wall_s / 100:
        yield (
            f"The costs exceed the clock's time by {duration(-unaccounted_s)}: "
            "work was still queued on the device, or the estimates are too high."
        )
    shared = any(found.share for found in run.findings)
    if shared and setup_s + idle_s >= NOTABLE_SHARE * wall_s:
        left_out = "setup and idle time" if idle_s > least_s else "setup"
        yield f"A finding's share of the run leaves out {left_out}."
    yield from lines_table(rank.lines, rank.wall_s)


def pace(run: Report, rank: RankReport) -> Iterator[str]:
    trained = [loop for each in run.ranks for loop in each.loops if loop.kind == "train"]
    inferred = any(loop.samples_inferred for loop in trained)
    rates = ((run.samples_per_s, inferred, "samples"), (run.tokens_per_s, True, "tokens"))
    known = [f"{about(number(rate), rough)} {unit}" for rate, rough, unit in rates if rate]
    if known and len(trained) > 1:  # a single loop has given its own
        paused = run.budget and (run.budget.eval_s or run.budget.checkpoint_s)
        counting = ", counting evaluation and saving" if paused else ""
        yield f"Trained on {' and '.join(known)} a second{counting}."
    if run.overhead_s is not None and run.duration_s:
        part = run.overhead_s / run.duration_s
        yield f"steptop's own work in the job: about {duration(run.overhead_s)} ({part:.1%})."


def device(run: Report, rank: RankReport) -> Iterator[str]:
    facts = []
    if (memory := rank.device_memory) and memory.peak_allocated is not None:
        limit = f" of {size(memory.limit)}" if memory.limit else ""
        facts.append(f"up to {size(memory.peak_allocated)}{limit} allocated")
    if (driver := rank.driver) and driver.mean_utilization is not None:
        facts.append(f"{share(driver.mean_utilization)} busy by {driver.source}'s figure")
    if rank.device_name or facts:
        yield f"Device: {', '.join([rank.device_name or rank.device, *facts])}."
    if rank.untimed_devices:
        yield f"Partly timed: work on {', '.join(rank.untimed_devices)} is not seen."
    for probe, why in rank.probes_off.items():
        yield f"Not observed: {probe} ({why})."


def machines(run: Report, rank: RankReport) -> Iterator[str]:
    for host in run.hosts:
        facts = []
        if host.mean_cpu is not None and host.cores:
            facts.append(f"{number(host.mean_cpu)} of {host.cores:g} cores on average")
        if host.peak_memory is not None:
            facts.append(f"up to {size(host.peak_memory)} of memory")
        if facts:
            yield f"{host.host if len(run.hosts) > 1 else 'Host'}: {', '.join(facts)}."


def logged_values(run: Report, rank: RankReport) -> Iterator[str]:
    values = []
    for name, logged in islice((rank.logged | rank.optimizer).items(), SHOWN_NAMES):
        last = "not finite" if logged.last is None else f"{logged.last:.4g}"
        bad = logged.not_finite
        often = f" (NaN or infinite {counted(bad, 'time')})" if bad else ""
        what = f" ({logged.source})" if logged.source.startswith("sum") else ""
        values.append(f"{name} {last}{what}{often}")
    if hidden := list((rank.logged | rank.optimizer).values())[SHOWN_NAMES:]:
        bad = sum(bool(logged.not_finite) for logged in hidden)
        of_them = f" ({bad:,} with NaN or infinity)" if bad else ""
        values.append(f"and {len(hidden):,} more{of_them} in steptop report --json")
    if values:
        yield f"Last logged: {', '.join(values)}."
