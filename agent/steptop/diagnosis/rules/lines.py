"""Lines of the script that take much of the time."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from steptop import units
from steptop.diagnosis import predict
from steptop.diagnosis.finding import Finding
from steptop.diagnosis.rules.advice import BACKGROUND_CATCH
from steptop.diagnosis.rules.base import LINE_SHARE, rule
from steptop.diagnosis.rules.context import RuleContext
from steptop.diagnosis.rules.evidence import seconds
from steptop.diagnosis.rules.hangs import hung_us
from steptop.diagnosis.rules.line_cures import cure_for, cure_for_function
from steptop.model import metrics
from steptop.model.modules import line_times_us
from steptop.model.state import Line, LoopState
from steptop.model.utilization import utilization
from steptop.protocol import phases
from steptop.protocol.entries import (
    IN_HOOK,
    PLAIN,
    READBACK,
    READS_BACK,
    RUNS_CODE,
    SLEEPS,
    WAITING,
)
from steptop.protocol.messages import SAMPLE_EVERY_US

SHORTEST_LINE_US = 1000  # in a tiny step, some trivial line always has a large share
SPREAD = 2  # times the threshold, for a helper in which no one line reaches it
LONG_CALL_US = 100_000  # its busiest line is then sampled in every call
DOMINANT = 0.9  # of a helper's time: such a line is named alone
FEWEST_SAMPLED_MS = 500  # of a model phase, for its samples to tell a line's share
_ADVICE = (
    "Make it faster or, if it only logs or uploads, move it to a background thread. "
    "If the time is expected, name it with steptop.phase()."
)
_MODEL_ADVICE = (
    "Make it faster. What is the same in every step can be made once, and what depends only on the "
    "sample can be made in the dataset."
)
_LIBRARY_ADVICE = (
    "See what the library does at that line. Its settings, or a callback or an environment that "
    "you gave it, decide how long that takes."
)
_MAY_WAIT = (
    "If it waits for the device, as indexing by a mask does, that time is the device's work and "
    "cannot be gained. There is no driver's figure to tell; steptop profile can."
)
_TRAINS = (".backward(", ".step(", ".zero_grad(")

Lines = dict[int, Line]  # by site


@rule("slow-code", LINE_SHARE)
def slow_code(case: RuleContext) -> Iterator[Finding]:
    """One line of your code, outside the loader and the optimizer, takes a large share of the time,
    in the step or between epochs. The line comes from stack samples, and is the innermost that is
    yours. Where a library runs the loop, it is that library's. A function with no single slow line
    is reported when its lines together take twice the threshold, 30% by default.

    Lines of your own `forward`, loss and hooks count too, unless they call a layer or do a layer's
    arithmetic: a matrix product, a convolution or a function of `torch.nn.functional`. The hooks
    that a library has put on the model count together, over forward and backward.

    steptop cannot tell logging from something that training needs, such as augmentation, clipping
    or an average of the weights. So it names the line, and gives the speed-up if the line took no
    time, which is the most that work on it can gain.

    A line must have been slow more than once, and take at least 1 ms a time. Work that you have
    named with `steptop.phase` is not reported, nor is work that is hidden behind the device's.
    No line is charged more than the device was idle, by the driver's figure where there is one.
    """
    for loop in case.costed_loops:
        yield from slow_in_loop(case, loop)
    if total_us := sum(loop.cost_us for loop in case.costed_loops):
        yield from _slow_among(case, case.rank.lines, total_us, None)


def slow_in_loop(case: RuleContext, loop: LoopState) -> Iterator[Finding]:
    if phases.FORWARD not in loop.phases and phases.COMPILED not in loop.phases:
        return  # the model itself is among the lines
    lines = {site: line for site, line in loop.lines.items() if not _mostly_collects(loop, line)}
    yield from _slow_among(case, lines, metrics.steady_us(loop) - hung_us(case, loop.id), loop)
    for phase in (phases.FORWARD, phases.BACKWARD):
        yield from _slow_in_model(case, loop, phase)
    yield from _slow_hooks(case, loop)


def own_us(line: Line) -> int:
    """Neither a wait for the device nor work that the line only queued."""
    return min(line.cost_us, line.host_us)


def exposed_us(case: RuleContext, loop: LoopState, host_us: float) -> float:
    """The most that some of the host's time can have cost: nothing while the device had work."""
    if not case.on_device:
        return host_us
    busy, used = loop.busy, utilization(loop.busy)
    measured_us = (used.estimate or 0) * busy.total_us if used and used.is_measured else 0
    return min(host_us, busy.total_us - max(busy.likely_us, measured_us))


def _may_be_waiting(case: RuleContext, loop: LoopState) -> bool:
    """Whether a line inside the model may only seem slow, as it waits for the device."""
    used = utilization(loop.busy) if case.on_device else None
    return used is not None and not used.is_measured


def _slow_in_model(case: RuleContext, loop: LoopState, phase: str) -> Iterator[Finding]:
    doing = (RUNS_CODE, SLEEPS) if case.on_device else (RUNS_CODE, SLEEPS, READS_BACK)
    times_us, sleeps_us = (line_times_us(loop, phase, kinds) for kinds in (doing, (SLEEPS,)))
    total_us = metrics.steady_us(loop)
    if hung_us(case, loop.id) or loop.inside.sampled_ms.get(phase, 0) < FEWEST_SAMPLED_MS:
        return
    lines = {}
    for site, time_us in times_us.items():
        call = WAITING if 2 * sleeps_us.get(site, 0) > time_us else PLAIN
        cost_us = round(exposed_us(case, loop, time_us))
        lines[site] = Line(phase, call, cost_us, round(time_us), loop.steps - 1)
    yield from _slow_groups(case, lines, total_us, loop)


def _slow_hooks(case: RuleContext, loop: LoopState) -> Iterator[Finding]:
    times_us: dict[int, float] = {}
    for phase in (phases.FORWARD, phases.BACKWARD):
        if loop.inside.sampled_ms.get(phase, 0) >= FEWEST_SAMPLED_MS:
            for site, time_us in line_times_us(loop, phase, (IN_HOOK,)).items():
                times_us[site] = times_us.get(site, 0) + time_us
    if not times_us or hung_us(case, loop.id):
        return
    lost_us = exposed_us(case, loop, sum(times_us.values()))
    each_us, site = lost_us / (loop.steps - 1), max(times_us, key=times_us.__getitem__)
    matters = case.matters(lost_us, metrics.steady_us(loop), case.limits["slow-code"])
    if matters and each_us >= SHORTEST_LINE_US:
        yield case.finding(
            f"A library's hooks on the model take {case.loss(lost_us, loop)}.",
            "Look for the call that gives this library your model, such as a tracker's watch(). "
            "If the hooks only log, have them do so less often, or leave that call out.",
            site=site,
            subject=f"{case.subject(loop)} hooks",
            lost_us=lost_us,
            cause=f"They take {units.duration_us(each_us)} of the mean step, most at "
            f"`{case.code(site)}`.",
            catch="Hooks that shard, prune or clip are part of training, and must stay."
            + f" {_MAY_WAIT}" * _may_be_waiting(case, loop),
            evidence={"code": case.code(site), "each_s": seconds(each_us), "count": loop.steps - 1},
        )


def _slow_among(
    case: RuleContext, lines: Lines, total_us: int, loop: LoopState | None
) -> Iterator[Finding]:
    suspects = {site: line for site, line in lines.items() if _is_suspect(case, site, line)}
    return _slow_groups(case, suspects, total_us, loop)


def _slow_groups(
    case: RuleContext, lines: Lines, total_us: int, loop: LoopState | None
) -> Iterator[Finding]:
    limit = case.limits["slow-code"]
    for group in _by_helper(case, lines):
        site = max(group, key=lambda key: own_us(lines[key]))
        top_us, lost_us = own_us(group[site]), sum(map(own_us, group.values()))
        if top_us >= DOMINANT * lost_us:
            group, lost_us = {site: group[site]}, top_us
        share = limit if case.matters(top_us, total_us, limit) else SPREAD * limit
        noticeable = lost_us >= SHORTEST_LINE_US * _calls(group, loop)
        if noticeable and case.matters(lost_us, total_us, share):
            yield _slow_lines(case, group, loop)


def _is_suspect(case: RuleContext, site: int, line: Line) -> bool:
    if line.phase != phases.OTHER:
        return False
    if line.call not in (PLAIN, WAITING) and (case.on_device or line.call != READBACK):
        return False
    repeats = line.count > 1 and 4 * (line.host_us - line.max_us) >= line.host_us
    return repeats and not case.code(site).startswith("gc.collect(")


def _by_helper(case: RuleContext, lines: Lines) -> list[Lines]:
    """The lines of one helper have one cause. Those of a training loop or a forward do not."""

    def function(site: int) -> tuple[str, str] | None:
        known = case.host.sites.get(site)
        return (known.path, known.function) if known and known.function.isidentifier() else None

    training = [loop.site for loop in case.rank.loops.values()]
    training += [
        known.id
        for known in case.host.sites.values()
        if known.caller
        or known.function == "forward"
        or any(call in known.text for call in _TRAINS)
    ]
    bodies = {None, *map(function, training)}
    groups: dict[object, Lines] = {}
    for site, line in lines.items():
        groups.setdefault(site if function(site) in bodies else function(site), {})[site] = line
    return list(groups.values())


def _calls(lines: Lines, loop: LoopState | None) -> int:
    """A call shorter than the time between samples is found in only one of its lines."""
    counts = [line.count for line in lines.values()]
    long = sum(line.host_us for line in lines.values()) >= LONG_CALL_US * max(counts)
    return max(counts) if long or not loop else min(loop.steps, sum(counts))


def _is_often_missed(line: Line, loop: LoopState) -> bool:
    return line.count < loop.steps - 1 and line.host_us < SAMPLE_EVERY_US * line.count


def _mostly_collects(loop: LoopState, line: Line) -> bool:
    """Automatic collections that the rest of the loop has no room for lie within this line."""
    elsewhere_us = sum(times.host_us for times in loop.phases.values()) - line.host_us
    return 0 in loop.gc and 2 * (loop.gc[0].host_us - elsewhere_us) >= line.host_us


def _slow_lines(case: RuleContext, lines: dict[int, Line], loop: LoopState | None) -> Finding:
    site = max(lines, key=lambda key: own_us(lines[key]))
    line, lost_us = lines[site], sum(map(own_us, lines.values()))
    what, code = "line", case.code(site)
    if len(lines) > 1:
        what, code = "function", f"{case.host.sites[site].function}(...)"
        line = replace(line, count=_calls(lines, loop))
    each = units.duration_us(lost_us / line.count)
    if loop:
        gain = predict.gain_from_shorter_steps(case.rank, loop, line.phase, lost_us)
    else:
        gain = predict.gain_from_saving(case.rank, {phases.OTHER: lost_us})
    when = "between epochs"
    if loop:
        when = "in evaluation" if loop.kind == "eval" else "in the step"
    doing = "sleeps or waits" if line.call == WAITING else "runs"
    spent = f"{each} a time, {line.count:,} times"
    # Samples do not tell how often a function was called, and they miss calls of a short line.
    if loop and (len(lines) > 1 or _is_often_missed(line, loop)):
        spent = f"{units.duration_us(lost_us / (loop.steps - 1))} of the mean step"
    advice, catch = _ADVICE, BACKGROUND_CATCH
    if line.phase in phases.MODEL:
        when, spent, advice, catch = f"in {line.phase}", f"{each} a step", _MODEL_ADVICE, ""
    elif site in case.host.sites and case.host.sites[site].caller:
        advice, catch = _LIBRARY_ADVICE, ""
    cure = cure_for(case.code(site)) or cure_for_function([*map(case.code, lines)])
    advice, catch = cure or (advice, catch)
    if loop and line.phase in phases.MODEL and _may_be_waiting(case, loop):
        catch = f"{catch} {_MAY_WAIT}".lstrip()
    return case.finding(
        f"One {what} {when} takes {case.loss(lost_us, loop)}.",
        advice,
        site=site,
        in_model=line.phase in phases.MODEL,
        lost_us=lost_us,
        gain=gain,
        cause=f"{f'`{code}`' if code else 'It'} {doing} for {spent}.",
        condition=f"if this {what} took no time",
        catch=catch or None,
        evidence={
            "code": code,
            "each_s": seconds(lost_us / line.count),
            "count": line.count,
            "between_passes": loop is None,
            "phase": line.phase,
        },
    )
