"""Workers, their batches, and where the time to make them goes."""

from __future__ import annotations

from typing import Final, Literal

from steptop.protocol.entries.packed import Packed


class Fetch(Packed):
    """One batch, as a worker made it."""

    start_us: int
    wall_us: int
    cpu_us: int
    collate_us: int = 0
    slowest_us: int = 0  # its slowest sample; 0 where samples cannot be timed singly
    slowest_index: int | None = None  # given only when that sample stands out
    samples: int = 0
    gc_us: int = 0  # of its wall time, in the garbage collector


IN_PROCESS: Final = -1  # Fetched.worker of a loader without workers; only some batches are timed


class Fetched(Packed, tag=10):
    """A worker's new batches. The totals also cover batches too quick to be listed."""

    rank: int
    pass_id: int
    worker: int
    batches: int
    wall_us: int
    cpu_us: int
    collate_us: int
    listed: list[Fetch] = []
    gc_us: int = 0  # within ``wall_us``


WorkerActivity = Literal["starting", "fetching", "collating", "idle", "exited"]


class WorkerStatus(Packed):
    pass_id: int
    worker: int
    pid: int
    activity: WorkerActivity
    since_us: int
    index: int | None = None  # the sample in hand


class Workers(Packed, tag=11):
    """All present workers of a rank. Replaces the previous list."""

    rank: int
    workers: list[WorkerStatus] = []


class WorkerDied(Packed, tag=12):
    rank: int
    at_us: int
    pass_id: int
    worker: int
    pid: int
    signal: str | None = None
    exit_code: int | None = None
    index: int | None = None


class BatchSize(Packed, tag=17):
    rank: int
    pass_id: int
    nbytes: int
    length: int | None = None  # batches in the pass, where that has become known


class TensorInfo(Packed):
    """One tensor of a batch. ``name`` is the way to it: ``0``, ``inputs.input_ids``."""

    name: str
    shape: list[int]
    dtype: str
    device: str


class BatchContents(Packed, tag=37):
    """Sums over the batches that were looked at, which are not all where steps are short."""

    rank: int
    pass_id: int
    batches: int
    samples: int
    tensors: list[TensorInfo] = []  # the first few of one batch
    count: int = 0  # all of its tensors
    counted_samples: int = 0  # of the batches whose tokens were counted
    certain: int = 0  # batches in which those were sure to be tokens
    tokens: int = 0
    positions: int = 0  # tokens and padding
    needed: int = 0  # positions, had each batch been padded only to its longest sequence
    given_whole: int = 0  # looks at which a model had last been given a batch as it came
    data_parallel: int = 0  # looks at which it was wrapped in DistributedDataParallel


class DataTime(Packed):
    """The time that stack samples found at one place in the making of batches."""

    kind: str  # one of data_kinds
    name: str  # a class, function or library
    site: int = 0  # the user's innermost line
    inner: int = 0  # the library's line that tells most
    in_worker: bool = False
    first: bool = False  # before the first batch of a pass was made
    wall_us: int = 0
    cpu_us: int = 0  # these three are 0 where the system does not tell them apart
    blocked_us: int = 0  # on a disk, a network or a lock
    gil_us: int = 0
    hits: int = 0


class DataTimes(Packed, tag=38):
    """What one process spent on so many more batches."""

    rank: int
    pass_id: int
    batches: int
    starts: int  # of passes
    in_worker: bool
    times: list[DataTime] = []


class SampleDigests(Packed, tag=39):
    """Checksums of the next few samples, early in a loop's first pass."""

    rank: int
    pass_id: int
    worker: int
    digests: list[int] = []


class UnusedBatches(Packed, tag=40):
    """More batches that reached no model, and the time that they took. Fewer, if negative."""

    rank: int
    pass_id: int
    batches: int
    wall_us: int
    doubtful: int = 0  # besides those: unused, unless several batches make one input
    doubtful_us: int = 0
