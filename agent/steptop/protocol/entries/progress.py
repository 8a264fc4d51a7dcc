"""How far the script has come, and whether it learns."""

from __future__ import annotations

from steptop.protocol.entries.packed import Packed


class Logged(Packed, tag=16):
    rank: int
    at_us: int
    values: dict[str, float]


class StepNumber(Packed, tag=65):
    """The script's own number for the next training step, where that is not the last plus one."""

    rank: int
    step: int


class Learning(Packed, tag=66):
    """The loss, learning rate and gradient norm that steptop found; the mean of quick updates."""

    rank: int
    at_us: int
    values: dict[str, float]
    summed: int = 1  # the backward calls whose values were added up to that loss
    further_bad: dict[str, int] = {}  # updates that were not finite, beyond the one that this is


class NotFinite(Packed, tag=67):
    """The first loss that was not finite. It is sent again if the loss recovers."""

    rank: int
    at_us: int
    nan: bool = True
    scaled: bool = False  # a GradScaler has skipped these steps
    step: int | None = None
    loop: int = 0
    site: int = 0  # of the backward call
    indices: list[int] | None = None
    recovered: bool = False


class Count(Packed, tag=68):
    """A reading of one of the script's own counters."""

    rank: int
    at_us: int
    source: str
    done: int
    total: int
    over: bool = False
    numbers: bool = False  # it gives the steps their numbers


class Saved(Packed, tag=69):
    """A checkpoint's file or folder was written."""

    rank: int
    at_us: int
    path: str
    step: int = 0  # the latest before it
