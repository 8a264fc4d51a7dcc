"""Books a stretch's spans to its rank, loop, pass and lines."""

from __future__ import annotations

from steptop.model import collectives, driver_windows
from steptop.model.busy import add_busy, busy_in, likely_busy_us, total_busy
from steptop.model.numbering import number_step
from steptop.model.state import Bucket, Busy, Line, LoopState, RankState, SlowStep, Times, end_us
from steptop.protocol import phases
from steptop.protocol.entries import (
    ESTIMATED,
    HOST_ONLY,
    IN_FORWARD,
    READBACK,
    TRACED,
    Span,
    Stretch,
)

KEPT_STRETCHES = 160
KEPT_BUCKETS = 120
KEPT_SLOWEST = 10
KEPT_BUCKET_LINES = 4
EVALUATION = "evaluation"

_WITHOUT_LINES = phases.LOADER | phases.MODEL | {phases.COMMUNICATION}
_PAUSE_PARTS = (phases.STARTUP, phases.TEARDOWN, phases.CHECKPOINT)


def loop_of(rank: RankState, loop_id: int) -> LoopState:
    if loop_id not in rank.loops:
        rank.loops[loop_id] = LoopState(loop_id)
    return rank.loops[loop_id]


def step_cost_us(stretch: Stretch) -> int:
    return sum([span.cost_us for span in stretch.spans if span.phase not in phases.NOT_STEP_TIME])


def add_stretch(rank: RankState, stretch: Stretch, now_us: int) -> None:
    if not rank.recent:
        rank.began_us = stretch.start_us
    rank.recent.append(stretch)
    del rank.recent[:-KEPT_STRETCHES]
    loop = loop_of(rank, stretch.loop) if stretch.loop else None
    on_device = rank.on_device and stretch.basis != HOST_ONLY
    _add_times(rank.phases, stretch.spans)
    exact = stretch.basis == TRACED
    busy, timed = None, []
    if loop:
        spans = [span for span in stretch.spans if span.phase != phases.IDLE]
        _add_to_loop(rank, loop, stretch.pass_id, spans)
        if on_device:
            busy = busy_in(spans, stretch.lag_us, exact)
            busy.steps, busy.step_work_us = int(stretch.step), loop.busy.step_work_us
            timed.append((loop.id, busy))
        if loop.steps:
            _add_lines(loop.lines, stretch.spans)
            if on_device:
                _follow_readbacks(rank, loop, stretch.spans, exact)
    else:
        for span in stretch.spans:
            if span.ref and span.phase == phases.SETUP:
                rank.setup_us[span.ref] = rank.setup_us.get(span.ref, 0) + span.cost_us
        if rank.steps:
            _add_lines(rank.lines, [span for span in stretch.spans if span.phase != phases.SETUP])

    if rank.info.world_size > 1:
        collectives.add_waits(rank, stretch)
    for span in stretch.spans:
        if span.phase in phases.LOADER and (epoch := rank.passes.get(span.ref)):
            epoch.startup_us += span.cost_us if span.phase == phases.STARTUP else 0
            epoch.teardown_us += span.cost_us if span.phase == phases.TEARDOWN else 0
            if loop is None:
                owner = loop_of(rank, epoch.loop)
                _add_to_loop(rank, owner, epoch.id, [span])
                if on_device and owner.steps > owner.host_only_steps:
                    timed.append((owner.id, busy_in([span], exact=exact)))
            elif epoch.loop != loop.id and span.phase == phases.DATA:
                loop_of(rank, epoch.loop).feeds = loop.id
                loop_of(rank, epoch.loop).fed_us += span.cost_us

    if rank.steps:
        own_us = sum([span.host_us for span in stretch.spans if span.phase != phases.IDLE])
        rank.longest_us = max(rank.longest_us, own_us)
    _follow_pauses(rank, loop, stretch)
    if loop:
        loop.optimizer_steps += stretch.optimizer_steps
        if stretch.step:
            _add_step(rank, loop, stretch, now_us, busy)
    for loop_id, part in timed:
        add_busy(rank.loops[loop_id].busy, part)
    if rank.driver_windows:
        driver_windows.add_time(rank, stretch, timed)


def _add_times(totals: dict[str, Times], spans: list[Span]) -> None:
    for span in spans:
        times = totals.get(span.phase)
        if times is None:
            times = totals[span.phase] = Times()
        times.cost_us += span.cost_us
        times.host_us += span.host_us


def _add_to_loop(rank: RankState, loop: LoopState, pass_id: int, spans: list[Span]) -> None:
    _add_times(loop.phases, spans)
    if epoch := rank.passes.get(pass_id):
        epoch.wall_us += sum([span.cost_us for span in spans])


def _add_lines(lines: dict[int, Line], spans: list[Span]) -> None:
    seen = set()
    for span in spans:
        if span.ref and span.phase not in _WITHOUT_LINES:
            line = lines.get(span.ref) or lines.setdefault(span.ref, Line(span.phase))
            if span.host_us >= line.max_us:
                line.phase, line.call, line.max_us = span.phase, span.call, span.host_us
            line.cost_us += span.cost_us
            line.host_us += span.host_us
            line.count += span.ref not in seen
            seen.add(span.ref)


def _follow_readbacks(rank: RankState, loop: LoopState, spans: list[Span], exact: bool) -> None:
    """Without a read-back, the work that it waited for would have hidden the idle time after it."""
    site, waited_us = rank.drained
    for span in spans:
        if span.call == READBACK and span.phase in phases.MODEL:
            line = loop.lines.setdefault(span.ref, Line(span.phase, READBACK))
            line.count += 1
            line.idle_after_us += span.cost_us - likely_busy_us(span, exact)
        elif span.call == READBACK and span.host_us > span.cost_us:
            site, waited_us = span.ref, span.host_us - span.cost_us
        elif not waited_us:
            continue
        elif span.phase in phases.MODEL and likely_busy_us(span, exact) == span.cost_us:
            waited_us = 0
        elif site in loop.lines and span.phase not in phases.NOT_STEP_TIME:
            hidden_us = min(waited_us, span.cost_us - span.busy_us)
            loop.lines[site].idle_after_us += hidden_us
            loop.lines[site].unclear_after_us += hidden_us if span.phase in phases.MODEL else 0
            waited_us -= hidden_us
    rank.drained = (site, waited_us)


def _follow_pauses(rank: RankState, active: LoopState | None, stretch: Stretch) -> None:
    for loop in rank.loops.values():
        if not loop.steps:
            continue
        pause = loop.pause_us
        for span in stretch.spans:
            if loop is active and span.phase not in (phases.STARTUP, phases.TEARDOWN):
                continue
            epoch = rank.passes.get(span.ref) if span.phase in phases.LOADER else None
            owner = rank.loops.get(epoch.loop) if epoch else active
            if owner and owner is not loop and span.phase != phases.CHECKPOINT:
                part = phases.OTHER if owner.kind == "train" else EVALUATION
            else:
                part = span.phase if span.phase in _PAUSE_PARTS else phases.OTHER
            if span.phase != phases.IDLE:
                pause[part] = pause.get(part, 0) + span.cost_us
        if loop is active and stretch.step and pause:
            _end_pause(rank, loop, stretch.pass_id)


def _end_pause(rank: RankState, loop: LoopState, pass_id: int) -> None:
    epoch = rank.passes.get(pass_id)
    if epoch and epoch.steps:  # a break within the pass; but a look-ahead loader ends early
        _add_up(loop.interrupted_us, _outside_loader(loop.pause_us))
        loop.pause_us = {k: us for k, us in loop.pause_us.items() if k == phases.TEARDOWN}
        return
    passes = (rank.passes.get(other) for other in reversed(loop.passes))
    if previous := next((other for other in passes if other and other.steps), None):
        previous.pause_us = loop.pause_us
    _add_up(loop.paused_us, loop.pause_us)
    loop.pause_us = {}


def _outside_loader(pause_us: dict[str, int]) -> dict[str, int]:
    return {part: us for part, us in pause_us.items() if us and part not in phases.LOADER}


def between_passes_us(loop: LoopState) -> int:
    """The time between a training loop's passes, without its own start-up and teardown."""
    # What lies between the passes of an evaluation is training.
    return sum(_outside_loader(loop.paused_us).values()) if loop.kind == "train" else 0


def interruptions_us(rank: RankState, loop: LoopState) -> dict[str, int]:
    """The time inside a training loop's passes that went to something else, by cause."""
    if loop.kind != "train":
        return {}
    parts_us = dict(loop.interrupted_us)
    room_us = _last_interruption_us(rank, loop)
    for part in (EVALUATION, phases.CHECKPOINT):
        if (time_us := min(loop.pause_us.get(part, 0), room_us)) > 0:
            _add_up(parts_us, {part: time_us})
            room_us -= time_us
    return parts_us


def _last_interruption_us(rank: RankState, loop: LoopState) -> int:
    """How much of the time since a loop's latest step still belongs to its pass."""
    last = rank.passes.get(loop.passes[-1]) if loop.passes else None
    ended_us = last.ended_us if last and last.steps and last.exhausted else None
    # A loader that reads ahead ends early, so an evaluation that recurs in the pass counts too.
    recurring_us = 0
    for other in rank.loops.values() if EVALUATION in loop.interrupted_us else ():
        later = [epoch for epoch in map(rank.passes.get, other.passes) if epoch]
        later = [epoch for epoch in later if epoch.began_us >= loop.last_step_us]
        if later and len(later) < other.pass_count:
            recurring_us += later[0].wall_us
    return max((ended_us or 0) - loop.last_step_us, recurring_us)


def away_us(rank: RankState, loop: LoopState) -> int:
    """All the time that a training loop stood still for other work, in and between its passes."""
    return between_passes_us(loop) + sum(interruptions_us(rank, loop).values())


def _add_step(
    rank: RankState, loop: LoopState, stretch: Stretch, now_us: int, busy: Busy | None
) -> None:
    cost_us = step_cost_us(stretch)
    rank.steps += 1
    rank.current_loop = loop.id
    loop.steps += 1
    number = number_step(rank, loop)
    loop.estimated_steps += stretch.basis == ESTIMATED
    loop.host_only_steps += stretch.basis == HOST_ONLY
    loop.last_step_us = end_us(stretch)
    if rank.first_step_us is None:
        rank.first_step_us = loop.last_step_us
    if stretch.samples is not None:
        loop.samples = (loop.samples or 0) + stretch.samples
    if epoch := rank.passes.get(stretch.pass_id):
        epoch.steps += 1
        epoch.samples += stretch.samples or 0
        epoch.step_us += cost_us
    if loop.steps == 1:
        loop.began_us = stretch.start_us
        _add_times(loop.warmup, stretch.spans)
        return
    loop.step_times.add(cost_us)
    _add_to_history(loop, stretch, busy)
    if loop.history[-1].steps == 1:
        loop.history[-1].number = number
    if len(loop.slowest) < KEPT_SLOWEST or cost_us > loop.slowest[-1].cost_us:
        loop.slowest.append(SlowStep(cost_us, loop.steps, stretch.start_us, now_us, rank.steps))
        loop.slowest[-1].number = number
        loop.slowest = sorted(loop.slowest, key=lambda step: -step.cost_us)[:KEPT_SLOWEST]


def _add_to_history(loop: LoopState, stretch: Stretch, busy: Busy | None) -> None:
    if not loop.history or loop.history[-1].steps >= loop.bucket_steps:
        if len(loop.history) == KEPT_BUCKETS:
            pairs = zip(loop.history[::2], loop.history[1::2], strict=True)
            loop.history = [_merge(first, second) for first, second in pairs]
            loop.bucket_steps *= 2
        loop.history.append(Bucket(stretch.start_us, loop.steps))
    bucket = loop.history[-1]
    bucket.steps += 1
    bucket.samples += stretch.samples or 0
    costs, lines = bucket.cost_us, bucket.lines_us
    for span in stretch.spans:
        if span.phase not in phases.NOT_STEP_TIME:
            costs[span.phase] = costs.get(span.phase, 0) + span.cost_us
            if span.call == IN_FORWARD:
                loop.inside.direct_us += span.cost_us
            elif span.ref and span.phase == phases.OTHER:
                lines[span.ref] = lines.get(span.ref, 0) + span.cost_us
    if bucket.steps == loop.bucket_steps:
        _keep_top_lines(bucket)
    if busy:
        add_busy(bucket.busy, busy)


def _merge(first: Bucket, second: Bucket) -> Bucket:
    first.steps += second.steps
    first.samples += second.samples
    _add_up(first.cost_us, second.cost_us)
    for site, cost_us in second.lines_us.items():
        first.lines_us[site] = first.lines_us.get(site, 0) + cost_us
    _keep_top_lines(first)
    first.busy = total_busy([first.busy, second.busy])
    return first


def _keep_top_lines(bucket: Bucket) -> None:
    top = sorted(bucket.lines_us.items(), key=lambda item: -item[1])
    bucket.lines_us = dict(top[:KEPT_BUCKET_LINES])


def _add_up(totals: dict[str, int], more: dict[str, int]) -> None:
    for name, amount in more.items():
        totals[name] = totals.get(name, 0) + amount
