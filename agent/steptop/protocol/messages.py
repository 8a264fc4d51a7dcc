"""What an agent sends to its collector. Never recorded, so it may change with any release.

Times are ``perf_counter_ns``, which all processes of a host share. Ids are the agent's own.
"""

from __future__ import annotations

from typing import Annotated, Final

from msgspec import Meta, Struct

from steptop.protocol import entries
from steptop.protocol.entries import Loader, Packed

MAX_MESSAGE_BYTES: Final = 8 << 20
MAX_MARKS: Final = 100_000  # integers in one message
SAMPLE_EVERY_US: Final = 20_000  # between stack samples, until they thin out

# What a sample caught the training thread doing, beyond the calls of entries.Span.
MAYBE_READBACK: Final = 16  # float(), print() and the like, which wait only if given a tensor
PAUSED: Final = 18  # in a debugger, or at a prompt
TAKING: Final = 19  # waiting on a queue

Natural = Annotated[int, Meta(ge=0)]


class Identity(Packed, tag=101):
    """Sent first, and again when it changes. The collector settles ``info.rank``."""

    info: entries.RankInfo
    ranked: bool  # a launcher or torch.distributed gave the rank
    began_ns: int
    libraries: list[str]  # folders whose code is not the user's
    parent: int | None = None  # if multiprocessing started it
    daemon: bool = False  # as a pool's processes are


class PassNote(Packed, tag=102):
    id: int
    at_ns: int
    loop: int
    site: int
    dataset: str
    loader: Loader
    length: int | None = None
    reused: bool = False
    by_hand: bool = False  # from an explicit iter()
    workers_of: int = 0  # the earlier pass whose persistent workers serve this one


class WorkerNote(Packed, tag=103):
    pass_id: int
    worker: int
    pid: int


class CallNote(Packed, tag=104):
    """Where a mark's word was first called from. It names a loop that has no DataLoader."""

    word: int
    site: int


class Name(Packed, tag=105):
    id: int
    name: str


class InnerSample(Packed, tag=143):
    """More of the sample of that moment, for the case that it fell in a model phase."""

    at_ns: int
    ms: int  # that it stands for
    lines: list[tuple[int, int, int]]  # site, owner and doing, as in entries.SampledLine


class Dated(Packed, tag=144):
    """An entry whose loop is the one that was running at that moment."""

    at_ns: int
    entry: entries.InsideEntry


class Launches(Packed, tag=159):
    """When the latest of the script's own collectives were queued on a device, and their sites."""

    made: list[tuple[int, int]]


class CopyTime(Packed, tag=130):
    """What the copies between two marks took on the device. In a gap, only what stayed queued."""

    after: int  # the marks' words
    until: int
    site: int
    device_us: int


class Goodbye(Packed, tag=106):
    error: str | None = None


class ValuesNote(Packed, tag=164):
    values: list[int | float]  # in threes: time, kind (see ``values``), number


class IndicesNote(Packed, tag=165):
    """The indices of a pass's latest batches, sent when a loss is not finite."""

    pass_id: int
    first: int  # the number of the first of these batches, from 1
    batches: list[list[int] | None]


class SingleSamples(Packed, tag=166):
    """What a stream without a batch size gives are samples, which are batched after its loader."""

    pass_id: int


# As the agent sends them, these carry its own ids and clock (in microseconds), and no rank.
RankEntry = (
    entries.WorkersJoined | entries.WorkerDied | entries.GcPauses | entries.Compilation
    | entries.Condition | entries.Logged | entries.BatchSize | entries.DeviceMemory | entries.Stack
    | entries.Fetched | entries.CommandReply | entries.DriverReading
    | entries.BatchContents | entries.DataTimes | entries.SampleDigests
    | entries.OutOfMemory | entries.Holder
    | entries.Collectives | entries.Parallelism | entries.Awaiting
)  # fmt: skip
Note = (
    Identity | PassNote | WorkerNote | CallNote | Name | Goodbye | entries.Site | entries.Notice
    | InnerSample | Dated
    | ValuesNote | IndicesNote | entries.Failed | entries.Count | entries.Saved | entries.Overhead
    | CopyTime | entries.Profiling
    | RankEntry
    | Launches | SingleSamples
)  # fmt: skip
# What a worker writes to its file of counters, with its own ids for sites.
WorkerEntry = (
    entries.Site | entries.DataTimes | entries.SampleDigests | entries.Holder | entries.OutOfMemory
)


class Queue(Packed):
    """The loader that was read last."""

    pass_id: int
    awaited: int | None
    consumed: int
    outstanding: int
    capacity: int


class Message(Struct, omit_defaults=True):
    pid: int
    at_ns: Natural
    marks: list[Natural] = []  # time, word, time, word...
    samples: list[tuple[int, int, int]] = []  # time, site, call
    readings: list[tuple[int, int]] = []  # a mark's time, and when the device passed it
    unread_ns: int | None = None  # the oldest mark whose reading is still to come
    notes: list[Note] = []
    queue: Queue | None = None
    lost: int = 0  # marks dropped just before these
    flushed: bool = False
    dumps_stack: bool = False  # it answers counters.STACK_SIGNAL
