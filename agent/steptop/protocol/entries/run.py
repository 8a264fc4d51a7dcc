"""The run and its ranks: who they are, what steptop tells of them, and how they end."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from steptop.protocol.entries.packed import Packed


class Settings(Struct, omit_defaults=True):
    """The user's choices for the rules. They are recorded, so that a replay agrees with the run."""

    ignore: list[str] = []
    thresholds: dict[str, float] = {}
    bell: bool = False


class RunInfo(Packed, tag=1):
    id: str
    name: str
    command: list[str]  # with secrets masked
    host: str
    cwd: str
    started_at: float  # Unix time
    version: str
    platform: str  # as sys.platform
    job_id: str | None = None  # the launcher's, shared by the hosts of one job
    output_captured: bool = False
    settings: Settings | None = None
    is_trace: bool = False  # read from a torch.profiler trace, and not watched by steptop


Timing = Literal["host", "events", "sampled", "untimed", "trace"]


class RankInfo(Packed, tag=2):
    """Sent when a rank appears, and again whenever one of these changes."""

    rank: int
    pid: int
    world_size: int = 1
    python: str = ""
    torch: str = ""
    threads: int = 1  # torch's intra-op threads
    device: str = "cpu"  # "cuda:0", "mps:0"
    device_name: str | None = None
    device_uuid: str | None = None
    timing: Timing = "host"  # "untimed": a device, but only host time is known
    other_devices: list[str] = []  # in use but not timed: the figures are partial
    probes_off: dict[str, str] = {}  # probe: why
    sharing_strategy: str | None = None
    restarts: int = 0
    launches_block: bool = False  # CUDA_LAUNCH_BLOCKING is set
    rocm: bool = False  # its "cuda" is AMD's


class Site(Packed, tag=3):
    """A line of code. ``path`` names the cell in a notebook."""

    id: int
    path: str
    line: int
    function: str = ""
    text: str = ""
    users: bool = True  # False for a library's line
    caller: int = 0  # of a line of a library that runs the loop: the user's line that it is under


class Stack(Packed, tag=19):
    """Sites, outermost first, of the training thread or of one worker."""

    rank: int
    at_us: int
    sites: list[int]
    worker: int | None = None
    pass_id: int = 0


class Output(Packed, tag=22):
    """The job's output as written, escapes and all. ``skipped`` bytes before it were left out."""

    text: str
    skipped: int = 0
    end: int = 0  # bytes that the job had written by now, and so a place in its log


class Alert(Packed, tag=23):
    """A finding began. Marks the scrubber; the finding itself is worked out from the state."""

    at_us: int
    rule: str
    severity: str
    rank: int | None = None
    message: str = ""
    step: int | None = None  # where the finding is about one


class Notice(Packed, tag=24):
    """Something about steptop itself that the user should know, such as dropped data."""

    text: str
    stepped_aside: bool = False  # an agent stopped watching, so the figures are incomplete


class RankEnded(Packed, tag=25):
    rank: int
    at_us: int
    clean: bool = True  # it said goodbye, and was not killed
    error: str | None = None  # the last line of an uncaught exception


class Ended(Packed, tag=26):
    status: Literal["finished", "failed", "killed", "ended"]  # "ended": how is unknown
    exit_code: int | None = None


class CommandReply(Packed, tag=27):
    """A rank's answer to a viewer's command."""

    rank: int
    id: int  # the command's
    path: str | None = None  # of the file that it made, on the rank's host
    error: str | None = None


class Stopped(Packed, tag=74):
    """steptop has ended the job, for a finding of a rule of ``--stop-on``."""

    at_us: int
    rule: str
    message: str
    where: str | None = None
    rank: int | None = None


class Failed(Packed, tag=64):
    """What a process said of its end, or left behind.

    A ``suspect`` exception counts only if the job fails: the script had caught it, or its process
    is no rank. ``crash`` is a fatal signal in a rank, and ``worker`` one in a worker of its. At
    ``exit`` it waits for threads or processes. One that is ``gone`` said nothing.
    """

    at_us: int
    kind: Literal["exception", "suspect", "crash", "worker", "exit", "gone"]
    error: str  # its class, or a signal
    message: str
    where: str | None = None
    traceback: str | None = None
    rank: int | None = None
    index: int | None = None  # the sample that was being loaded


class Overhead(Packed, tag=70):
    """The agent's own time in the rank's process so far."""

    rank: int
    own_us: int
