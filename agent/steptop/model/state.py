"""All that is known of a run on one host. Bounded in size, and encodable as a keyframe.

Only ``fold`` changes it. Rules, snapshots and reports read it. Released keyframes are read by
position, so fields are never removed or reordered: see ``replay/released.py``.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from steptop.model.course import CountState, Save
from steptop.model.data import DataState
from steptop.model.inside import Inside
from steptop.model.stats import Histogram, Series
from steptop.protocol import entries, phases

LoopKind = Literal["train", "eval", "load"]


def end_us(stretch: entries.Stretch) -> int:
    """When the host passed its last boundary."""
    return stretch.start_us + sum([span.host_us for span in stretch.spans])


class Times(Struct, array_like=True, gc=False):
    """Time in a phase: what it cost the job, and what the host's clock showed."""

    cost_us: int = 0
    host_us: int = 0


class Busy(Struct, array_like=True):
    """The device's busy time within ``total_us`` of loop time in which it was timed."""

    total_us: int = 0
    low_us: int = 0
    likely_us: int = 0
    high_us: int = 0
    idle_us: dict[str, int] = {}  # total - likely, by cause: data, host, launch, epochs
    unclear_us: int = 0  # of the host's idle time: copies and such, which may have been work
    awaited_us: int = 0  # beyond low: the host was waiting for the device
    checked_us: int = 0  # the weight of the time for which the driver's figure is known
    found_us: int = 0  # the work that the driver saw in that time, beyond low + awaited
    shared: bool = False  # that figure may count other processes
    steps: int = 0
    step_work_us: int = 0  # the device's work in one step, by a profile
    exact: bool = False  # all of it is read from a profile
    copied_us: int = 0  # the copies in low + awaited, which a driver does not count


class DriverWindow(Struct, array_like=True):
    """The time between two of the driver's readings, and the stretches booked in it so far."""

    start_us: int
    end_us: int | None = None
    share: float | None = None
    shared: bool = False
    total_us: float = 0
    loops_us: float = 0
    least_us: float = 0  # without copies
    weights_us: dict[int, float] = {}  # by loop


class Line(Struct, array_like=True, gc=False):
    """Time at one of the user's lines, outside the model and the loader."""

    phase: str
    call: int = entries.PLAIN
    cost_us: int = 0
    host_us: int = 0
    count: int = 0  # stretches in which it appeared
    max_us: int = 0
    idle_after_us: int = 0  # of a read-back: idle time after it that the queue could have hidden
    unclear_after_us: int = 0  # the part of that in model phases, which may have been work


class Bucket(Struct, array_like=True):
    """Neighbouring steps of a loop, without startup and teardown."""

    at_us: int
    first_step: int
    steps: int = 0
    samples: int = 0
    retired: int = 0  # holds its place in released keyframes
    cost_us: dict[str, int] = {}  # by phase
    lines_us: dict[int, int] = {}  # by site
    busy: Busy = field(default_factory=Busy)
    number: int = 0  # its first step's, as the user counts, where that differs


class SlowStep(Struct, array_like=True, gc=False):
    """One of a loop's slowest steps."""

    cost_us: int
    step: int  # within its loop, from 1
    start_us: int
    seen_us: int  # the tick that brought it
    overall: int = 0  # among the steps of all the rank's loops, from 1
    number: int = 0  # as the user counts, where that differs


class PassState(Struct):
    """One iteration over a loader. Users know it as an epoch."""

    id: int
    loop: int
    number: int  # within its loop, from 1
    began_us: int
    loader: entries.Loader | None = None
    length: int | None = None
    reused: bool = False
    ended_us: int | None = None
    exhausted: bool = False
    steps: int = 0
    samples: int = 0
    step_us: int = 0
    startup_us: int = 0
    teardown_us: int = 0
    wall_us: int = 0  # its own time: a loop nested in it is not counted
    workers_alive: int | None = None
    # Between its last step and the loop's next pass: teardown, evaluation, checkpoint, other,
    # startup. Empty until that pass has made a step.
    pause_us: dict[str, int] = {}
    first_fetch_us: int | None = None  # the part of its startup spent making the first batch


class Load(Struct, array_like=True, gc=False):
    """Sums of the host's readings, in cores, taken while a loop was stepping."""

    readings: int = 0
    own: float = 0.0  # the training process
    job: float = 0.0
    queued: float = 0.0  # the job's threads that waited for a core
    throttled: float = 0.0  # share of the cgroup's periods


class WorkerTotals(Struct):
    """The batches of one worker, over all passes."""

    batches: int = 0
    wall_us: int = 0
    cpu_us: int = 0
    collate_us: int = 0
    retired: int = 0  # holds its place in released keyframes
    durations: Histogram = field(default_factory=Histogram)
    recent: list[entries.Fetch] = []
    gc_us: int = 0  # within ``wall_us``


class SlowSample(Struct, array_like=True, gc=False):
    """How often one sample was the slowest of its batch, and for how long."""

    count: int = 0
    total_us: int = 0
    max_us: int = 0


class LoopState(Struct):
    """The passes over one dataset at one line, and their steps."""

    id: int
    site: int = 0
    dataset: str | None = None
    steps: int = 0
    samples: int | None = None
    optimizer_steps: int = 0
    estimated_steps: int = 0
    host_only_steps: int = 0
    last_step_us: int = 0  # when its latest step ended
    phases: dict[str, Times] = {}
    warmup: dict[str, Times] = {}  # the part of phases that its first step took
    lines: dict[int, Line] = {}  # by site, after the first step
    step_times: Histogram = field(default_factory=Histogram)  # after the first step
    history: list[Bucket] = []  # after the first step
    bucket_steps: int = 1
    slowest: list[SlowStep] = []  # slowest first
    busy: Busy = field(default_factory=Busy)
    pass_count: int = 0
    passes: list[int] = []  # ids in RankState.passes; the oldest are forgotten
    pause_us: dict[str, int] = {}  # time since its latest step, split as PassState.pause_us
    paused_us: dict[str, int] = {}  # all finished pauses together
    workers: dict[int, WorkerTotals] = {}
    in_process: WorkerTotals = field(default_factory=WorkerTotals)  # some batches of no worker
    slow_samples: dict[int, SlowSample] = {}  # by index
    batch_bytes: int | None = None
    feeds: int = 0  # the loop whose steps read this loader beside their own
    gc: dict[int, Line] = {}  # by site of gc.collect(); 0 for automatic collections
    fed_us: int = 0  # how long the loop that it feeds has waited for it
    load: Load = field(default_factory=Load)
    inferred: bool = False  # its steps come from model calls, so their count is an estimate
    samples_inferred: bool = False
    others: bool = False  # it stands for all loops beyond the limit
    # Between two steps of one pass, but outside this loop: evaluation, checkpoint, other.
    interrupted_us: dict[str, int] = {}
    data: DataState = field(default_factory=DataState)
    inside: Inside = field(default_factory=Inside)
    exchanges: int = 0  # backward passes that ended in an exchange of gradients
    began_us: int | None = None  # its first step's start
    first_number: int = 1  # of its first step, as the user counts
    numbers: list[int] = []  # of its latest steps, once they differ from its own count
    data_gc_us: int = 0  # long collections in its wait for batches

    @property
    def kind(self) -> LoopKind:
        if phases.BACKWARD in self.phases or self.optimizer_steps:
            return "train"
        return "load" if phases.MODEL.isdisjoint(self.phases) else "eval"

    @property
    def cost_us(self) -> int:
        return sum(times.cost_us for times in self.phases.values())


class Compiles(Struct):
    """The compilations of one function."""

    function: str
    caller: int = 0
    count: int = 0
    first_us: int = 0  # duration of the first
    total_us: int = 0
    last_at_us: int = 0
    reason: str | None = None


class Stall(Struct):
    """A long time without a boundary. Whether it is a hang is for the rule to say."""

    phase: str
    since_us: int
    until_us: int
    pass_id: int = 0
    site: int = 0
    worker: int | None = None  # awaited
    index: int | None = None  # the sample in that worker's hands
    over: bool = False
    excused: bool = False  # a debugger, input() or a stopped process
    silent: bool = False  # no pulse came: the GIL was held
    steps: int = 0  # made before it
    usual_us: int = 0  # the longest step or pause that the rank had finished before it
    stack: list[int] = []
    worker_stack: list[int] = []
    train_steps: int = 0
    loop: int = 0  # whose pass was under way
    midway: bool = False  # that pass had made a step
    computing: bool = False  # whoever was awaited was last seen using the CPU
    worker_idle: bool = False  # the awaited worker had nothing left to do
    call: int = entries.PLAIN
    awaiting: entries.Awaiting | None = None
    train_passes: int = 0  # begun before it


class Death(Struct):
    """A worker that died, with the last readings before it did."""

    entry: entries.WorkerDied
    reading: entries.ProcessReading | None = None  # the worker's last
    system: entries.SystemReading | None = None  # the last before it, without processes


class MemoryFailure(Struct):
    """An error for lack of memory, and the loop that the rank was in."""

    entry: entries.OutOfMemory
    loop: int = 0


class Held(Struct):
    """A variable that grows, as last seen, and the loop that the rank was in."""

    entry: entries.Holder
    loop: int = 0


class Communication(Struct):
    """A rank's collectives. The time that they cost is its phase of that name."""

    collectives: dict[str, entries.Collective] = {}
    held_us: dict[int, int] = {}  # by site
    exchanged_us: dict[int, int] = {}  # the part of that at the end of backward passes
    estimated: bool = False  # the counts and sizes
    total_us: int | None = None
    wrapper: entries.Parallelism | None = None
    awaiting: entries.Awaiting | None = None


class RankState(Struct):
    """One training process."""

    info: entries.RankInfo
    phases: dict[str, Times] = {}
    lines: dict[int, Line] = {}  # by site: between steps, after the first loop began
    loops: dict[int, LoopState] = {}
    passes: dict[int, PassState] = {}
    current_loop: int = 0
    steps: int = 0
    longest_us: int = 0  # the longest finished stretch since the first step
    recent: list[entries.Stretch] = []
    drained: tuple[int, int] = (0, 0)  # the latest read-back's site, and wait not yet outweighed
    pulse: entries.Heartbeat | None = None
    stalls: list[Stall] = []  # only the last can be open
    workers: list[entries.WorkerStatus] = []
    deaths: list[Death] = []
    stacks: list[entries.Stack] = []  # the latest of each process
    compiles: dict[int, Compiles] = {}  # by the site of the definition
    observed: dict[str, entries.Condition] = {}
    logged: dict[str, Series] = {}
    memory: entries.DeviceMemory | None = None
    driver: entries.DriverReading | None = None
    throttled_us: dict[str, int] = {}  # by reason
    driver_at_us: int = 0
    # "private", "open_files", "workers_private", "device_allocated", "driver_utilization"
    series: dict[str, Series] = {}
    first_step_us: int | None = None  # when it ended
    ended: entries.RankEnded | None = None
    open_files_limit: int | None = None
    clock_lost_us: int = 0  # throttled time, weighted by how far the clock was below its usual one
    began_us: int = 0  # the start of its first stretch
    peak_step: entries.StepMemory | None = None  # the highest on the device
    memory_errors: list[MemoryFailure] = []  # the first and the latest of each place
    holders: dict[str, Held] = {}
    profile: entries.Profile | None = None  # the latest
    communication: Communication = field(default_factory=Communication)
    driver_windows: list[DriverWindow] = []  # the last is open
    trained_step: int = 0  # the number of its latest training step
    next_step: int = 0  # that of the next, where the script has given it
    numbered_from: tuple[int, int] = (1, 1)  # the step at which numbers started over, and its own
    counts: dict[str, CountState] = {}  # by source
    found: dict[str, int] = {}  # the logged names that steptop found, and the values in each sum
    not_finite: entries.NotFinite | None = None
    saves: list[Save] = []
    setup_us: dict[int, int] = {}  # by site
    own_us: int | None = None  # the agent's time

    @property
    def step(self) -> int:
        """The number of its latest step, as the user counts: see ``numbering``."""
        return self.trained_step or self.steps

    profiling: entries.Profiling | None = None  # the latest capture

    @property
    def on_device(self) -> bool:
        return self.info.device != "cpu"

    @property
    def open_stall(self) -> Stall | None:
        return self.stalls[-1] if self.stalls and not self.stalls[-1].over else None

    @property
    def wall_us(self) -> int:
        """By the host's clock, so that the sum of the costs can be checked against it."""
        return end_us(self.recent[-1]) - self.began_us if self.recent else 0

    usual_clock_mhz: int = 0  # the highest at which the GPU worked with nothing amiss
    further_bad: dict[str, int] = {}  # found values that were not finite, and shared a point


class HostState(Struct):
    """One machine of a job, with its ranks."""

    seq: int = 0
    now_us: int = 0
    info: entries.RunInfo | None = None
    ranks: dict[int, RankState] = {}
    sites: dict[int, entries.Site] = {}
    system: entries.SystemReading | None = None
    series: dict[str, Series] = {}  # by the names of fields of SystemReading
    output: str = ""  # its tail, as written
    output_skipped: int = 0
    alerts: list[entries.Alert] = []
    notices: list[str] = []
    ended: entries.Ended | None = None
    truncated: bool = False  # set by a reader: the recording stops short and nothing writes it
    stepped_aside: str | None = None  # what the first agent that stopped watching said
    limits_met: list[str] = []  # the lists that were shortened, in sentences
    output_end: int = 0  # bytes that the job had written by now
    replies: list[entries.CommandReply] = []  # the latest
    stopped: entries.Stopped | None = None
    oom_killed_us: int | None = None  # when the cgroup's count of kills was last seen to rise
    failures: list[entries.Failed] = []

    @property
    def status(self) -> str:
        if self.ended:
            return "killed" if self.stopped else self.ended.status
        return "truncated" if self.truncated else "running"

    @property
    def cores(self) -> float | None:
        return self.system.cores if self.system else None

    def where(self, site_id: int) -> str | None:
        site = self.sites.get(site_id)
        return f"{site.path}:{site.line}" if site else None
