"""The entries of a run: what the collector records and what viewers receive.

This is the recording format, so it only grows: add new fields last and with a default, and never
reuse a tag. Times named ``*_us`` are microseconds since the run began, on its host's monotonic
clock. ``None`` is unknown. A site, loop or pass id of 0 means none.
"""

from __future__ import annotations

from steptop.protocol.entries.communication import *
from steptop.protocol.entries.data import *
from steptop.protocol.entries.inside import *
from steptop.protocol.entries.memory import *
from steptop.protocol.entries.packed import *
from steptop.protocol.entries.profile import *
from steptop.protocol.entries.progress import *
from steptop.protocol.entries.readings import *
from steptop.protocol.entries.run import *
from steptop.protocol.entries.steps import *

Entry = (
    RunInfo | RankInfo | Site | LoopInfo | PassBegan | PassEnded | WorkersJoined | Stretch
    | InsideEntry
    | Heartbeat | Fetched | Workers | WorkerDied | GcPauses | Compilation | Condition | Logged
    | BatchSize | DeviceMemory | Stack | SystemReading | DriverReading | Output | Alert | Notice
    | Failed | StepNumber | Learning | NotFinite | Count | Saved | Overhead
    | RankEnded | Ended | Stopped | CommandReply
    | BatchContents | DataTimes | SampleDigests | UnusedBatches
    | OutOfMemory | Holder
    | Profile | Profiling
    | Collectives | Parallelism | Awaiting
)  # fmt: skip


class Tick(Packed):
    """One round of the collector, about four a second. ``seq`` counts from 1 without gaps."""

    seq: int
    at_us: int
    entries: list[Entry]
