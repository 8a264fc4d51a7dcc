"""What the ranks exchange."""

from __future__ import annotations

from typing import Literal

from steptop.protocol.entries.packed import Packed


class Collective(Packed):
    """The calls of one collective from one line."""

    name: str  # "all_reduce"
    calls: int | None = None  # None where only samples saw it
    nbytes: int | None = None  # of all the calls
    site: int = 0
    source: str = ""  # "DDP", "FSDP" and the like; empty for the script's own call
    time_us: int | None = None  # hidden or not; only a profile knows it


class Collectives(Packed, tag=59):
    """A rank's collectives since the last such entry."""

    rank: int
    made: list[Collective]
    estimated: bool = False  # torch's recorder had dropped some, so the rest stand for them
    total_us: int | None = None  # in which any was running; only a profile knows it


class Parallelism(Packed, tag=60):
    """What exchanges the model's gradients. All but ``kind`` is known only of DDP."""

    rank: int
    kind: Literal["DDP", "FSDP"]
    nbytes: int | None = None  # of the gradients
    dtypes: str = ""
    compresses: bool = False  # it has a communication hook
    unused_bytes: int | None = None  # None unless it searches for unused parameters
    overlap_us: int | None = None  # of an exchange with the backward pass, on average


class Awaiting(Packed, tag=61):
    """The oldest collective that a stalled rank has begun and not finished."""

    rank: int
    at_us: int
    name: str  # as it was called; empty once it has finished
    operation: str = ""  # as the backend knows it
    group: str = ""
    group_size: int | None = None
    seq: int = 0  # its place among the group's collectives
    nbytes: int | None = None
    site: int = 0
    source: str = ""
