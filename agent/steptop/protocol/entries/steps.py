"""Loops, their passes, and the spans that tile a rank's time."""

from __future__ import annotations

from typing import Final, Literal

from steptop.protocol.entries.packed import Packed


class LoopInfo(Packed, tag=4):
    rank: int
    id: int
    site: int
    dataset: str | None = None  # its class; None for a loop without a DataLoader
    inferred: bool = False  # its steps come from model calls, not from batches or the script
    others: bool = False  # it stands for all loops beyond the limit
    sizes_assumed: bool = False  # its batches do not show their size, so the loader's is taken


class Loader(Packed):
    """The settings of a DataLoader."""

    num_workers: int = 0
    batch_size: int | None = None
    persistent_workers: bool = False
    prefetch_factor: int | None = None
    pin_memory: bool = False
    start_method: str | None = None
    in_order: bool = True
    iterable: bool = False
    own_collate: bool = False  # its collate_fn is the user's code, not torch's or a library's


class PassBegan(Packed, tag=5):
    rank: int
    id: int
    loop: int
    at_us: int
    loader: Loader | None = None  # None for the one pass of a loop without a DataLoader
    length: int | None = None  # batches
    reused: bool = False  # this very DataLoader object was iterated before


class PassEnded(Packed, tag=6):
    rank: int
    id: int
    at_us: int
    exhausted: bool = False


class WorkersJoined(Packed, tag=7):
    """A teardown is over. ``alive`` workers had not exited when the wait for them ended."""

    rank: int
    pass_id: int
    alive: int


# Span.call: what the stack samples caught the host doing.
PLAIN: Final = 0
COPY: Final = 1  # a copy to the device
READBACK: Final = 2  # .item(), .cpu() and the like; on a model phase, one somewhere inside it
WAITING: Final = 3  # sleeping, or blocked on a lock, queue or socket
QUEUED: Final = 4  # device work launched between probed calls, or a non-blocking copy
AWAITS: Final = 5  # the part of a model phase spent waiting in its read-backs
IMPORTING: Final = 9
COLLECTIVE: Final = 12  # inside a call of torch.distributed
GRADIENTS: Final = 13  # the end of a backward pass, where DDP or FSDP waits for its exchange
IN_FORWARD: Final = 17  # a forward method that was called directly


class Span(Packed):
    phase: str
    host_us: int
    cost_us: int
    ref: int = 0  # the pass for startup, data and teardown; otherwise the user's line
    call: int = PLAIN
    busy_us: int = 0  # the part of the cost in which the device was certainly busy


# Stretch.basis: where its costs come from.
MEASURED: Final = 0
ESTIMATED: Final = 1  # from other steps, which were timed on the device
HOST_ONLY: Final = 2  # the device was not timed: cost repeats host time
TRACED: Final = 3  # from a profiler's record of the device: busy_us is all the busy time


class Stretch(Packed, tag=8):
    """Consecutive spans: a step, or time between steps. A rank's stretches tile its wall time.

    The host's spans run on from ``start_us``, and their costs from ``start_us + lag_us``. In a step
    with very many spans, those of one phase and line are added together.
    """

    rank: int
    start_us: int
    spans: list[Span]
    loop: int = 0  # 0 outside loops, though loader spans still name their pass
    pass_id: int = 0
    step: bool = False
    samples: int | None = None
    optimizer_steps: int = 0
    lag_us: int = 0
    basis: int = MEASURED


class Heartbeat(Packed, tag=9):
    """What a rank is doing right now. None comes while the job holds the GIL or is stopped."""

    rank: int
    at_us: int
    phase: str
    since_us: int  # its last boundary
    site: int = 0  # the user's line, by the latest sample
    pass_id: int = 0  # the pass being started, read or torn down
    steps: int = 0  # of all loops, including those whose costs are not yet known
    train_steps: int = 0
    awaited: int | None = None  # the worker whose batch is due
    ready: int | None = None  # batches that wait in the queue
    capacity: int | None = None
    debugger: bool = False  # stopped in a debugger, or waiting for input()
    call: int = PLAIN  # or what it may wait in: COLLECTIVE, GRADIENTS, or READBACK for the device


class GcPauses(Packed, tag=13):
    """The garbage collector's pauses since the last such entry. They lie inside other phases."""

    rank: int
    count: int
    pause_us: int
    site: int = 0
    explicit: bool = False  # gc.collect() was called at that site
    at_us: int | None = None  # when it ended, if this is one long collection
    fetching: bool = False  # that one came while the loop waited for a batch


class Compilation(Packed, tag=14):
    rank: int
    at_us: int
    duration_us: int
    function: str
    definition: int  # site
    caller: int = 0  # site
    reason: str | None = None


class Condition(Packed, tag=15):
    """A condition seen in the job. ``detail`` is the operator that fell back to the CPU."""

    rank: int
    what: Literal["anomaly-mode", "mps-fallback"]
    site: int = 0
    detail: str = ""
