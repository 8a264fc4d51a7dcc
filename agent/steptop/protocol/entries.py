"""The entries of a run: what the collector records and what viewers receive.

This is the recording format, so it only grows: add new fields last and with a default, and never
reuse a tag. Times named ``*_us`` are microseconds since the run began, on its host's monotonic
clock. ``None`` is unknown. A site, loop or pass id of 0 means none.
"""

from __future__ import annotations

from typing import Final, Literal

from msgspec import Struct


class Packed(Struct, array_like=True, omit_defaults=True, gc=False):
    """Encoded by position."""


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


class Logged(Packed, tag=16):
    rank: int
    at_us: int
    values: dict[str, float]


class BatchSize(Packed, tag=17):
    rank: int
    pass_id: int
    nbytes: int
    length: int | None = None  # batches in the pass, where that has become known


class MemoryParts(Packed):
    """What held the memory at one moment, in bytes."""

    weights: int = 0  # with buffers
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    other: int = 0


class StepMemory(Packed):
    """A step's peak on the device. It is ``exact`` if torch's peak counter rose to it."""

    peak: int
    phase: str
    exact: bool
    parts: MemoryParts
    phases: dict[str, int] = {}  # the peak of each
    batch_bytes: int = 0  # the most that was neither weights, gradients nor optimizer state
    whole_gradients: int = 0  # their size when all exist, which may not be at the peak


class DeviceMemory(Packed, tag=18):
    """As torch's allocator sees it, in bytes. ``reserved`` is the driver's figure on MPS."""

    rank: int
    allocated: int | None = None  # the least in the latest step
    reserved: int | None = None
    limit: int | None = None
    peak: int | None = None  # of the run, by torch's counter
    step: StepMemory | None = None  # the highest since the last entry


MemoryPlace = Literal["device", "host", "shared"]


class OutOfMemory(Packed, tag=55):
    """An error for lack of memory. A later entry of the same ``number`` knows more about it."""

    rank: int
    at_us: int
    number: int  # from 1, in its process
    place: MemoryPlace
    message: str  # with the exception's type
    phase: str
    site: int = 0
    shape: list[int] | None = None  # of the batch
    usual_shape: list[int] | None = None
    parts: MemoryParts | None = None
    limit: int | None = None
    grad_enabled: bool = False
    largest: str | None = None  # the variable that held most, besides the model
    largest_bytes: int = 0
    worker: int | None = None  # it lost a batch, and the training process knows nothing of it


class Holder(Packed, tag=56):
    """A variable that grew along with the memory, at each of three looks or more."""

    rank: int
    at_us: int
    name: str  # as the script would write it
    kind: str  # its type's name
    on_device: bool = False
    site: int = 0  # the line that adds to it
    items: int | None = None
    nbytes: int | None = None  # an estimate; unknown for a graph
    graph: bool = False  # its tensors are attached to autograd's graph
    pinned: bool = False
    capacity: int | None = None  # the most items that it takes
    by_index: bool = False  # a dataset's dictionary, with whole numbers as keys
    grown: int = 0  # by how much the memory rose meanwhile
    over_us: int = 0  # in that time
    worker: int | None = None


class Stack(Packed, tag=19):
    """Sites, outermost first, of the training thread or of one worker."""

    rank: int
    at_us: int
    sites: list[int]
    worker: int | None = None
    pass_id: int = 0


# ModuleTime.waste
UNUSED: Final = 1  # backward computes gradients for its weights, and no optimizer has them
DENSE: Final = 2  # an embedding gets a gradient for every row, though a step uses few


class ModuleTime(Packed):
    """One module in one step. Times include its children, unless they are its ``own``."""

    model: str  # the class of the outermost module, numbered where a step has several
    name: str  # as in that module's named_modules()
    type: str
    forward_us: int = 0
    backward_us: int = 0
    own_forward_us: int = 0
    own_backward_us: int = 0
    calls: int = 0
    definition: int = 0  # site of its forward method
    caller: int = 0  # site
    weights: int = 0  # elements of its own parameters that get a gradient
    waste: int = 0
    slow_dtype: str | None = None  # it computes in a type that the device is slow at
    compiled: bool = False  # or scripted, so its children are not seen


class Unbatched(Packed):
    """An optimizer that updates its tensors one at a time, and why."""

    optimizer: str
    tensors: int
    why: Literal["setting", "groups", "class", "tensors"]


class Slices(Packed):
    """Many slices of one tensor. Backward makes a gradient of the whole tensor for each."""

    module: str  # the key of the module that took them; empty if none did
    count: int
    backward_us: int


class ModuleTimes(Packed, tag=43):
    """A closer look at one step, on the device's clock."""

    rank: int
    loop: int
    forward_us: int
    backward_us: int
    modules: list[ModuleTime]
    synchronized: bool = False  # the device was waited for at each module
    optimized: int = 0  # elements in all optimizers
    unbatched: Unbatched | None = None
    slices: list[Slices] = []


# SampledLine.doing
RUNS_CODE: Final = 0  # Python, another library, or tensor operations other than the next kind
COMPUTES: Final = 1  # a matrix product, a convolution or a function of torch.nn
SLEEPS: Final = 2
READS_BACK: Final = 3  # or copies, and so may wait for the device
CALLS_LAYER: Final = 4  # the time is in a library's module
AROUND: Final = 5  # another line has this time too, further in or out
IN_HOOK: Final = 6  # a library's hook on the model runs code or sleeps


class SampledLine(Packed):
    phase: str
    site: int  # 0 for time at no known line
    owner: int  # site of the forward method that it is in, or was called from
    doing: int
    ms: int  # that its samples stand for


class SampledLines(Packed, tag=44):
    """The stack samples in a loop's model phases since the last such entry."""

    rank: int
    loop: int
    lines: list[SampledLine]


class LineRuns(Packed, tag=45):
    """How often some lines inside the model ran in one step, by site."""

    rank: int
    loop: int
    runs: dict[int, int]


class GilHeld(Packed, tag=46):
    """The training thread waited for the GIL while another thread was at this line."""

    rank: int
    loop: int
    thread: str
    site: int
    lost_us: int


InsideEntry = ModuleTimes | SampledLines | LineRuns | GilHeld


class ProcessReading(Packed):
    pid: int
    rank: int
    worker: int | None = None
    cpu: float | None = None  # cores
    rss: int | None = None
    private: int | None = None
    threads: int | None = None
    open_files: int | None = None
    open_files_limit: int | None = None
    stopped: bool = False  # by SIGSTOP or Ctrl+Z
    pinned: int | None = None  # of a rank; it is part of private


class SystemReading(Packed, tag=20):
    """The job's process tree and its limits, about once a second. Sizes are bytes."""

    processes: list[ProcessReading] = []
    cpu: float | None = None  # cores that the job uses
    cores: float | None = None  # cores that it may use: affinity and cgroup quota
    machine_cpu: float | None = None  # cores busy on the whole machine
    run_queue: float | None = None  # the job's threads that wait for a core, on average
    quota_throttled: float | None = None  # share of cgroup periods that hit the quota
    memory: int | None = None  # shared pages counted once
    memory_available: int | None = None  # left until the machine's or cgroup's limit
    memory_limit: int | None = None
    shm_used: int | None = None
    shm_limit: int | None = None
    read_per_s: float | None = None
    oom_kills: int | None = None  # since the run began
    efficiency_cores: int | None = None  # those of ``cores`` that are slow ones, on a Mac


class DriverReading(Packed, tag=21):
    """What the driver says of one rank's device. Shares are fractions."""

    rank: int
    source: str  # "NVML" or "ioreg"
    utilization: float | None = None  # all processes
    own_utilization: float | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    temperature_c: float | None = None
    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    throttle_reasons: list[str] | None = None  # "power cap", "thermal", "hardware", "power brake"
    other_processes: int | None = None
    other_memory: int | None = None
    default_power_limit_w: float | None = None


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


class Profiling(Packed, tag=77):
    """The time for which torch.profiler ran on request, and the median step around it."""

    rank: int
    from_us: int
    to_us: int | None = None  # None while it runs
    before_us: int | None = None
    after_us: int | None = None


class Stopped(Packed, tag=74):
    """steptop has ended the job, for a finding of a rule of ``--stop-on``."""

    at_us: int
    rule: str
    message: str
    where: str | None = None
    rank: int | None = None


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


class Operation(Packed):
    """An operator or a kernel in one phase, without the operators inside it."""

    name: str
    phase: str
    calls: int
    time_us: int  # on the device, if the profile has one
    host_us: int = 0  # of an operator
    full_name: str = ""  # of a kernel
    operator: str = ""  # that launches most of a kernel's time


GapCause = Literal["data", "launch", "read-back", "host", "queue"]


class Gap(Packed):
    """The device's idle gaps of one kind. On the CPU, the times when no operator ran."""

    cause: GapCause
    phase: str
    doing: str  # the host's innermost operator, annotation or function, if known
    time_us: int
    first_us: int  # the part in the first step
    count: int
    longest_us: int


class Profile(Packed, tag=48):
    """Sums over the steps of the main loop that torch.profiler saw. Replaces an earlier one."""

    rank: int
    steps: int
    wall_us: int
    busy_us: int | None  # None without a record of a device
    operators: list[Operation] = []
    kernels: list[Operation] = []
    gaps: list[Gap] = []
    flops: dict[str, float] = {}  # by dtype, largest first; empty if any went uncounted
    uncounted: str | None = None  # why
    overhead_us: int = 0  # an allowance for what the profiler added to the host's time
    workers: bool | None = None  # whether the DataLoader has any; None without one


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


class Overhead(Packed, tag=70):
    """The agent's own time in the rank's process so far."""

    rank: int
    own_us: int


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
