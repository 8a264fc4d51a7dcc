"""How a run ended, what was found, and what it ran with."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import astuple
from datetime import datetime, timezone

from steptop.diagnosis.finding import Finding
from steptop.model.progress import EPOCH
from steptop.protocol.entries import Loader
from steptop.reports.document import Block, Code, Heading, Paragraph, Table
from steptop.reports.schema import NowReport, Report
from steptop.units import (
    DASH,
    counted,
    duration,
    factor,
    phase_in_words,
    ranks,
    short_place,
)

SHOWN_FRAMES = 6


def outcome(run: Report) -> Iterator[Block]:
    elapsed = duration(run.duration_s)
    outcome = {
        "running": f"running for {elapsed}",
        "finished": f"finished in {elapsed}",
        "ended": f"ended after {elapsed} (exit code unknown)",
        "truncated": f"truncated: the recording stops after {elapsed}",
    }.get(run.status, f"{run.status} after {elapsed}")
    outcome = f"a trace of {elapsed}" if run.is_trace else outcome
    code = f" with exit code {run.exit_code}" if run.exit_code else ""
    partly = ", NOT WATCHED TO THE END" if run.stepped_aside else ""
    yield Heading(f"steptop: {run.name or 'a run'}, {outcome}{code}{partly}", level=1)
    if run.is_trace:
        yield "Times include the profiler's overhead, which makes the host look slower than it is."
    if run.stepped_aside:
        yield run.stepped_aside
        yield "What the job did after that is missing from this report."
    elif not run.ranks:
        yet = " yet" if run.status == "running" else ""
        yield f"No PyTorch loop, model call or DataLoader has been seen{yet}."
    yield from _standing(run)


def _standing(run: Report) -> Iterator[str]:
    """Where the ranks that have not ended are. Those in one place share a line."""
    places: dict[tuple[str, str | None], dict[int, NowReport]] = {}
    for rank in run.ranks:
        if rank.now:
            places.setdefault((rank.now.phase, rank.now.where), {})[rank.rank] = rank.now
    for (phase, where), there in places.items():
        now = min(there.values(), key=lambda each: each.for_s)
        who = f"{ranks(there).capitalize()}: " if len(run.ranks) > 1 else ""
        if run.member != "rank":
            who = who.replace("Ranks", "Processes").replace("Rank", "Process")
        label = "Now" if run.status == "running" else "Last seen"
        place = f" at {short_place(where)}" if where else ""
        yield f"{who}{label} in {phase}{place} for {duration(now.for_s)}."
        if now.workers and not who:
            states = (f"{worker.id} {worker.activity}" for worker in now.workers)
            yield f"Workers: {', '.join(states)}."


def lead(run: Report) -> Iterator[Block]:
    """The worst finding, unless a post-mortem says more."""
    alarms = [found for found in run.findings if found.severity != "info" and not found.resolved]
    if alarms and not run.failure:
        more = f" This and {counted(len(alarms) - 1, 'more finding')} are below." * bool(alarms[1:])
        yield f"{alarms[0].headline}{more or ' What to do is below.'}"


def progress(run: Report) -> Iterator[Block]:
    if run.progress and run.status != "finished" and run.progress.done < run.progress.total:
        done, total, left_s, source = astuple(run.progress)
        left = "" if left_s is None else f", about {duration(left_s)} left"
        counter = "steps of the epoch" if source == EPOCH else f"by {source}"
        yield f"Progress: {done:,} of {total:,} {counter}{left}."


def postmortem(run: Report, in_full: bool = False) -> Iterator[Block]:
    """In brief, it leaves out a traceback that the job has printed itself."""
    if (failure := run.failure) is None:
        return
    yield Heading("Why it failed")
    first, _, rest = str(failure).partition("\n")
    yield first
    if rest and not (in_full and failure.traceback):
        yield Code("\n".join(rest.splitlines()[:SHOWN_FRAMES]))
    if words := failure.circumstances(failure.where, len(run.ranks) > 1):
        yield words
    if failure.traceback and in_full:
        yield Code(failure.traceback)
    elif failure.traceback and not failure.traceback.startswith(("Traceback", "  + ")):
        yield Code("\n".join(failure.traceback.splitlines()[-2 * SHOWN_FRAMES - 1 :]), depth=2)
    others = [rank for rank in run.ranks if rank.error and rank.rank != failure.rank]
    for rank in others[:SHOWN_FRAMES] if len(run.ranks) > 1 else ():
        yield f"Then rank {rank.rank}: {rank.error}"


def reminder(run: Report) -> Iterator[Block]:
    if run.failure and run.ranks:
        yield Heading("It ended with")
        yield str(run.failure).partition("\n")[0]


def date(run: Report) -> Iterator[Block]:
    if run.started_at is not None:
        began = datetime.fromtimestamp(run.started_at, timezone.utc)
        yield f"Started on {began:%Y-%m-%d at %H:%M} UTC."


def findings(run: Report) -> Iterator[Block]:
    stepped = any(loop.steps for rank in run.ranks for loop in rank.loops)
    if run.findings:
        yield Heading("Findings")
    elif stepped and not run.not_judged:
        yield Heading("No findings")
    for found in run.findings:
        yield from _finding(found, run.member if len(run.ranks) > 1 else None)
    if run.not_judged:
        yield Heading("Not judged")
        yield from run.not_judged


def _finding(found: Finding, member: str | None) -> Iterator[Block]:
    severity = "resolved" if found.resolved else found.severity
    rank = f", {member} {found.rank}" if member and found.rank is not None else ""
    place = f" at {found.where}" if found.where else ""
    yield Heading(f"{found.rule} ({severity}{rank}){place}", level=3, severity=severity)
    yield Paragraph(found.headline, depth=2)
    if evidence := f"{found.detail} {found.cause}".strip():
        yield Paragraph(evidence, depth=2)
    if stack := [str(frame) for frame in found.frames]:
        hidden = len(stack) - SHOWN_FRAMES
        outer = [f"... {counted(hidden, 'outer frame')}"] if hidden > 0 else []
        yield Code("\n".join([*outer, *stack[-SHOWN_FRAMES:]]), depth=3)
    yield Paragraph(f"{'What to do: ' * (severity != 'info')}{found.advice}", depth=2)
    if found.change:
        yield Code(found.change, depth=3)
    if found.catch:
        yield Paragraph(f"The catch: {found.catch}", depth=2)
    if speedup := found.predicted_speedup:
        gain = f"{factor(speedup)} as fast {found.condition or ''}".rstrip()
        if phase := found.next_bottleneck:
            gain += f"; {phase_in_words(phase)} would then cost most"
        yield Paragraph(f"Predicted: {gain}.", depth=2)


def setting(run: Report) -> Iterator[Block]:
    rows = [["steptop", run.version or DASH]]
    rows += [["platform", host.platform or DASH] for host in run.hosts[:1]]
    for rank in run.ranks[:1]:
        keys = ("python", "torch", "device", "timing", "threads", "world_size")
        rows += [[key.replace("_", " "), str(getattr(rank, key) or DASH)] for key in keys]
        for loop in rank.loops:
            if loop.passes and (loader := loop.passes[-1].loader):
                rows.append([f"{loop.kind} loader", _loader(loader)])
    if run.settings.ignore:
        rows.append(["ignored rules", ", ".join(run.settings.ignore)])
    rows += [[rule, f"{limit}"] for rule, limit in run.settings.thresholds.items()]
    yield Heading("What it ran with")
    if run.command:
        yield Code(shlex.join(run.command))
    yield Table(["what", "value"], rows, (0, 1))
    yield from run.limits_met


def _loader(loader: Loader) -> str:
    keys = ("batch_size", "num_workers", "persistent_workers", "prefetch_factor", "pin_memory")
    values = {key: getattr(loader, key) for key in (*keys, "start_method")}
    return ", ".join(f"{key}={value}" for key, value in values.items() if value is not None)


def notices(run: Report) -> Iterator[Block]:
    if notices := [text for text in run.notices if text != run.stepped_aside]:
        yield Heading("Notices")
        yield from notices
