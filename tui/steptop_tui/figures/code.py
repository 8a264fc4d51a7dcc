"""The user's code: the lines that take time, and the stacks of this moment."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from steptop.model.data_parts import data_parts
from steptop.model.metrics import steady
from steptop.model.modules import line_times_us
from steptop.model.state import HostState, Line, LoopState
from steptop.protocol import entries, phases
from steptop_tui.figures.scope import Scope, loop_name

_CALLS = {
    entries.COPY: "copy",
    entries.READBACK: "read-back",
    entries.WAITING: "waiting",
    entries.QUEUED: "queued",
}


@dataclass(frozen=True)
class CodeLine:
    """The time at one of the user's lines."""

    where: str | None  # None for the time that no sample fell in
    text: str
    phase: str
    call: str
    cost_us: float
    host_us: float
    share: float


@dataclass(frozen=True)
class TopLines:
    """The lines that take time, in steps and between them."""

    loop: str
    on_device: bool
    in_step: tuple[CodeLine, ...]  # each step, as a share of the step
    between: tuple[CodeLine, ...]  # in all, as a share of the run


@dataclass(frozen=True)
class StackFrame:
    """One call in a stack."""

    where: str
    function: str
    text: str
    users: bool


@dataclass(frozen=True)
class StackFigures:
    """The latest stack of a rank or a worker."""

    rank: int
    worker: int | None
    age_s: float
    frames: tuple[StackFrame, ...]  # outermost first


def top_lines(scope: Scope) -> TopLines | None:
    host, rank, loop = scope.host, scope.rank, scope.loop
    if loop is None or loop.steps < 2:
        return None
    steps, total_us = loop.steps - 1, max(loop.step_times.total_us, 1)
    in_step = _lines(host, loop.lines.items(), steps, total_us)
    other, named = steady(loop, phases.OTHER), [x for x in in_step if x.phase == phases.OTHER]
    cost_us = other.cost_us / steps - sum(line.cost_us for line in named)
    host_us = max(other.host_us / steps - sum(line.host_us for line in named), 0)
    in_step += _lines(host, _lines_inside(scope, loop), steps, total_us)
    in_step.sort(key=lambda line: -line.cost_us)
    if cost_us >= 1:
        share = cost_us * steps / total_us
        in_step.append(CodeLine(None, "", phases.OTHER, "", cost_us, host_us, share))
    between = _lines(host, rank.lines.items(), 1, max(rank.wall_us, 1))
    return TopLines(loop_name(rank, loop), rank.on_device, tuple(in_step), tuple(between))


def _lines_inside(scope: Scope, loop: LoopState) -> Iterator[tuple[int, Line]]:
    """Those of the loader and, on the CPU, of the model. On a device they only launch work."""
    shares: defaultdict[int, float] = defaultdict(float)
    for part in data_parts(loop):
        for line in part.lines:
            shares[line.site or line.inner] += line.share
    waited = steady(loop, phases.DATA)
    for site, share in shares.items():
        cost_us, host_us = round(share * waited.cost_us), round(share * waited.host_us)
        if cost_us:
            yield site, Line(phases.DATA, cost_us=cost_us, host_us=host_us)
    for phase in () if scope.rank.on_device else phases.MODEL:
        for site, time_us in line_times_us(loop, phase).items():
            if site not in loop.lines or loop.lines[site].phase != phase:
                yield site, Line(phase, cost_us=round(time_us), host_us=round(time_us))


def _lines(
    host: HostState, lines: Iterable[tuple[int, Line]], count: int, total_us: int
) -> list[CodeLine]:
    return [
        CodeLine(
            host.where(site),
            host.sites[site].text.strip(),
            line.phase,
            _CALLS.get(line.call, ""),
            line.cost_us / count,
            line.host_us / count,
            line.cost_us / total_us,
        )
        for site, line in sorted(lines, key=lambda item: -item[1].cost_us)
        if site in host.sites and (line.cost_us or line.host_us)
    ]


def stacks(scope: Scope) -> tuple[StackFigures, ...]:
    """Of all ranks, the chosen one first."""
    pairs = sorted(scope.job.ranks, key=lambda pair: pair[1] is not scope.rank)
    return tuple(
        StackFigures(
            rank.info.rank,
            stack.worker,
            max(host.now_us - stack.at_us, 0) / 1e6,
            tuple(
                StackFrame(f"{site.path}:{site.line}", site.function, site.text.strip(), site.users)
                for site in filter(None, map(host.sites.get, stack.sites))
            ),
        )
        for host, rank in pairs
        for stack in sorted(
            rank.stacks, key=lambda each: -1 if each.worker is None else each.worker
        )
    )
