"""Holds the driver's utilization against the stretches of the same time.

A window runs from one reading to the next. What the driver saw in it, beyond the work that the
boundaries prove, is shared among its loops by how much of their time was unclear. So set-up, pauses
and another loop's work do not count for a loop, however short its epochs are.
"""

from __future__ import annotations

from steptop.model.busy import least_us, most_us
from steptop.model.state import Busy, DriverWindow, RankState, end_us
from steptop.protocol.entries import DriverReading, Stretch

MAX_WINDOWS = 32  # that wait for their stretches, as in a stall
LONGEST_US = 6_000_000  # a reading says nothing of a longer silence before it
_ANY_TIME = 0.05  # other streams and threads can work at any time, so all of it has some weight
_LEAST_LOOP_SHARE = 0.5


def weight_us(busy: Busy) -> float:
    """How much room there is for work that the boundaries do not prove."""
    return most_us(busy) - least_us(busy) + _ANY_TIME * busy.total_us


def _own_share(rank: RankState, reading: DriverReading) -> float | None:
    """The part of a reading that is the job's. On a Mac the screen always uses the GPU too."""
    if reading.other_processes:
        return reading.own_utilization
    if rank.info.device.startswith("mps") and reading.own_utilization is not None:
        return reading.own_utilization
    return reading.utilization


def add_reading(rank: RankState, reading: DriverReading, now_us: int) -> None:
    windows = rank.driver_windows
    if windows:
        closed = windows[-1]
        closed.end_us = now_us
        closed.share = _own_share(rank, reading) if now_us - closed.start_us <= LONGEST_US else None
        closed.shared = reading.other_processes is None
    windows.append(DriverWindow(now_us))
    if len(windows) > MAX_WINDOWS:
        _join(windows[0], windows.pop(1))


def _join(first: DriverWindow, second: DriverWindow) -> None:
    """Stretches come in order, so the second has none yet."""
    if first.share is None or second.share is None or second.end_us is None:
        first.share = None
    else:
        part = (second.end_us - second.start_us) / max(second.end_us - first.start_us, 1)
        first.share += part * (second.share - first.share)
    first.end_us = second.end_us


def add_time(rank: RankState, stretch: Stretch, timed: list[tuple[int, Busy]]) -> None:
    """``timed`` has the parts of the stretch that were booked to loops, by their ids."""
    windows, start_us, until_us = rank.driver_windows, stretch.start_us, end_us(stretch)
    while windows:
        window = windows[0]
        last_us = until_us if window.end_us is None else min(until_us, window.end_us)
        part = max(0, last_us - max(start_us, window.start_us)) / max(until_us - start_us, 1)
        window.total_us += part * sum([span.cost_us for span in stretch.spans])
        for loop_id, busy in timed:
            window.loops_us += part * busy.total_us
            window.least_us += part * (least_us(busy) - busy.copied_us)
            window.weights_us[loop_id] = window.weights_us.get(loop_id, 0) + part * weight_us(busy)
        if window.end_us is None or until_us < window.end_us:
            return
        _settle(rank, windows.pop(0), window.end_us)


def _settle(rank: RankState, window: DriverWindow, until_us: int) -> None:
    if window.share is None or window.loops_us <= _LEAST_LOOP_SHARE * window.total_us:
        return
    outside_us = _ANY_TIME * (window.total_us - window.loops_us)
    found_us = window.share * window.total_us - window.least_us
    fill = found_us / (sum(window.weights_us.values()) + outside_us)

    def check(busy: Busy, checked_us: float) -> None:
        busy.checked_us += round(checked_us)
        busy.found_us += round(checked_us * fill)
        busy.shared |= window.shared

    for loop_id, checked_us in window.weights_us.items():
        loop = rank.loops[loop_id]
        check(loop.busy, checked_us)
        for bucket in reversed(loop.history if checked_us else ()):
            if bucket.at_us < until_us:
                check(bucket.busy, min(checked_us, weight_us(bucket.busy)))
            if bucket.at_us <= window.start_us:
                break
