"""The step number that the user knows, which is the one to show.

It is the script's own where that can be read, as a framework's global step. Otherwise it counts
training steps, and all steps only in a run that has not trained.
"""

from __future__ import annotations

from bisect import bisect_right

from steptop.model.state import LoopState, RankState

KEPT_NUMBERS = 160


def number_step(rank: RankState, loop: LoopState) -> int:
    """Gives the step that was just counted its number. 0 where its loop's own count is that."""
    if loop.kind != "train":
        return 0
    number, rank.next_step = rank.next_step or rank.trained_step + 1, 0
    if number < rank.trained_step or not rank.trained_step:
        rank.numbered_from = (rank.steps, number)
    rank.trained_step = number
    if loop.steps == 1:
        loop.first_number = number
    if loop.numbers or number != loop.steps:
        loop.numbers.append(number)
        del loop.numbers[:-KEPT_NUMBERS]
    return number if loop.numbers else 0


def step_number(loop: LoopState, nth: int) -> int:
    """The number of a loop's nth step. That of an old step may be off by a few."""
    if not loop.numbers:
        return nth
    if 0 <= loop.steps - nth < len(loop.numbers):
        return loop.numbers[nth - loop.steps - 1]
    known = [(bucket.first_step, bucket.number or bucket.first_step) for bucket in loop.history]
    return interpolated([(1, loop.first_number), *known, (loop.steps, loop.numbers[-1])], nth)


def training_number(rank: RankState, nth: int) -> int:
    """The number of the rank's nth training step, which may be one that has only begun."""
    trains = [loop for loop in rank.loops.values() if loop.kind == "train" and loop.steps]
    loop = max(trains, key=lambda loop: loop.last_step_us, default=None)
    if loop is None or not loop.numbers:
        return nth
    ahead = nth - sum(each.steps for each in trains)
    if ahead <= 0:
        return step_number(loop, max(loop.steps + ahead, 1))
    made = loop.numbers.count(loop.numbers[-1])
    return loop.numbers[-1] + (made + ahead - 1) // accumulation(loop)


def accumulation(loop: LoopState) -> int:
    """How many of a loop's steps share a number, going by the latest number that is complete."""
    return loop.numbers.count(loop.numbers[-1] - 1) or 1 if loop.numbers else 1


def interpolated(points: list[tuple[int, int]], x: int) -> int:
    """Between sorted points, and level beyond their ends."""
    after = bisect_right(points, x, key=lambda point: point[0])
    if not after:
        return points[0][1]
    if after == len(points):
        return points[-1][1]
    (x0, y0), (x1, y1) = points[after - 1 : after + 1]
    return y0 + (y1 - y0) * (x - x0) // max(x1 - x0, 1)
