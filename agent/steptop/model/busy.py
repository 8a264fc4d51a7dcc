"""What the boundaries of spans prove about a device's busy time, and what they leave unclear."""

from __future__ import annotations

from steptop.model.state import Busy
from steptop.protocol import phases
from steptop.protocol.entries import AWAITS, COPY, QUEUED, READBACK, WAITING, Span

LAUNCH = "launch"  # the cause of idle time inside the model
HOST = "host"

# A device that has caught up still trails the host by a launch or so.
_CAUGHT_UP_US = 50
_CAUGHT_UP_SHARE = 0.02
_COPYING = 0.5  # at least this much of a blocking copy's cost is the device's, in real traces
FULL_QUEUE_US = 5000  # a launch queue holds about a thousand kernels, of 5 us at the least
_FULL_QUEUE_SPREAD = 3  # kernels are longer in some phases than in others
_IDLE_CAUSES = {
    phases.DATA: "data",
    **dict.fromkeys(phases.MODEL, LAUNCH),
    **dict.fromkeys((phases.STARTUP, phases.TEARDOWN, phases.CHECKPOINT), "epochs"),
}


def likely_busy_us(span: Span, exact: bool = False) -> int:
    """A model phase that ends with work still queued is taken to have kept the device busy."""
    cost_us, busy_us = span.cost_us, span.busy_us
    if span.phase in phases.MODEL and not exact:
        behind = busy_us >= _CAUGHT_UP_US and busy_us >= _CAUGHT_UP_SHARE * cost_us
        return cost_us if behind or span.call == AWAITS else busy_us
    return busy_us


def busy_in(spans: list[Span], lag_us: int = 0, exact: bool = False) -> Busy:
    """The device was ``lag_us`` behind at the start. With ``exact`` its own record was read."""
    busy = Busy(exact=exact)
    depths_us: list[int] = []  # of the queue, after each model phase in which it may have run dry
    began_deep = False
    for place, span in enumerate(spans, 1):
        cost_us, busy_us = span.cost_us, span.busy_us
        before_us, lag_us = lag_us, lag_us + cost_us - span.host_us
        busy.total_us += cost_us
        busy.low_us += busy_us
        if span.phase == phases.TRANSFER:
            busy.copied_us += busy_us + _awaited_copy_us(span, exact)
        if busy_us == cost_us:  # hidden or all busy, as most spans on a device are
            busy.likely_us += cost_us
            busy.high_us += cost_us
            continue
        likely_us = likely_busy_us(span, exact)
        launches = not exact and may_launch(span)
        busy.likely_us += likely_us
        busy.high_us += cost_us if launches else busy_us
        if likely_us < cost_us:
            cause = HOST if span.call == READBACK else _IDLE_CAUSES.get(span.phase, HOST)
            busy.idle_us[cause] = busy.idle_us.get(cause, 0) + cost_us - likely_us
            if launches and cause == HOST and any(map(_uses_device, spans[place - 1 : place + 1])):
                busy.unclear_us += cost_us - likely_us
        if span.call == COPY:
            busy.awaited_us += _awaited_copy_us(span, exact)
        elif span.call == AWAITS:
            busy.awaited_us += likely_us - busy_us
        elif span.phase in phases.MODEL:
            depths_us.append(busy_us)
            began_deep |= before_us >= FULL_QUEUE_US
    if began_deep and min(depths_us) >= max(FULL_QUEUE_US, max(depths_us) / _FULL_QUEUE_SPREAD):
        # The host waited for room in the queue.
        busy.awaited_us = max(busy.awaited_us, busy.likely_us - busy.low_us)
    return busy


def may_launch(span: Span) -> bool:
    """Whether the host could have given the device work in it. A loader rarely does."""
    return span.call != WAITING and (span.phase not in phases.LAUNCH_NOTHING or span.busy_us > 0)


def _awaited_copy_us(span: Span, exact: bool) -> int:
    return int(_COPYING * (span.cost_us - span.busy_us)) if span.call == COPY and not exact else 0


def _uses_device(span: Span) -> bool:
    uses = span.call in (COPY, READBACK, QUEUED) or span.phase == phases.COMMUNICATION
    return uses and span.cost_us > 0


def add_busy(total: Busy, part: Busy) -> None:
    total.total_us += part.total_us
    total.low_us += part.low_us
    total.likely_us += part.likely_us
    total.high_us += part.high_us
    total.unclear_us += part.unclear_us
    total.awaited_us += part.awaited_us
    total.copied_us += part.copied_us
    total.checked_us += part.checked_us
    total.found_us += part.found_us
    total.steps += part.steps
    total.step_work_us = part.step_work_us or total.step_work_us
    total.shared |= part.shared
    total.exact |= part.exact
    for cause, idle_us in part.idle_us.items():
        total.idle_us[cause] = total.idle_us.get(cause, 0) + idle_us


def total_busy(parts: list[Busy]) -> Busy:
    total = Busy()
    for part in parts:
        add_busy(total, part)
    return total


def least_us(busy: Busy) -> int:
    """The device was behind, or the host waited for it."""
    return busy.low_us + busy.awaited_us


def most_us(busy: Busy) -> int:
    """Leaves out plain host code that ended with an empty queue, which ``high_us`` counts."""
    return busy.likely_us + (0 if busy.exact else busy.idle_us.get(LAUNCH, 0)) + busy.unclear_us
