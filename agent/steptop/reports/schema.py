"""The report's structs. Their fields are the keys of ``report --json``, in docs/reports.md.

Keys are added, and never renamed or removed. What is unknown is None.
"""

from __future__ import annotations

import json
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from steptop.diagnosis.finding import Finding
from steptop.model.budget import RunBudget
from steptop.model.failure import Postmortem
from steptop.model.metrics import Ceiling
from steptop.model.profile import Compute
from steptop.model.progress import Progress
from steptop.model.state import LoopKind
from steptop.model.utilization import Utilization
from steptop.protocol.entries import Loader, MemoryParts, Settings, TensorInfo
from steptop.reports.profile import OperationReport, ProfileReport


class PhaseReport(Struct):
    """All the time in one phase."""

    cost_s: float = 0.0
    host_s: float = 0.0


class LineReport(Struct):
    """All the time at one of the user's lines."""

    where: str | None
    text: str | None
    phase: str
    cost_s: float
    host_s: float


class ModuleReport(Struct):
    """One module in the mean step, with its children. An estimate from a few steps."""

    name: str
    type: str
    forward_s: float
    backward_s: float | None
    model: str
    own_s: float  # forward and backward, without its children
    calls: float
    compiled: bool


class ModelLineReport(Struct):
    """One of the user's lines inside the model, from stack samples."""

    where: str | None
    text: str
    phase: str
    host_s: float  # in the mean step
    share: float  # of that phase's host time


class WorkerReport(Struct):
    """One worker of a loader, over all epochs."""

    id: int
    batches: int
    busy_s: float
    cpu_s: float
    collate_s: float


class EpochReport(Struct):
    """One iteration over a loader."""

    number: int
    steps: int
    samples: int | None
    loader: Loader | None
    startup_s: float
    teardown_s: float
    wall_s: float
    mean_step_s: float | None
    length: int | None
    exhausted: bool
    pause_s: dict[str, float] | None

    def as_dict(self) -> dict[str, Any]:
        """The loader's settings stand beside the other keys."""
        own = asdict(self)
        loader = own.pop("loader")
        return own | {key: getattr(loader, key, None) for key in Loader.__struct_fields__}


class StepReport(Struct):
    """How long a loop's first step took, and its later ones."""

    first: float | None
    mean: float | None
    p50: float | None
    p95: float | None
    max: float | None


class DataPartReport(Struct):
    """One part of the making of a batch, estimated from stack samples."""

    name: str
    kind: str
    where: str | None  # the user's line, or without one the library's
    text: str | None
    share: float
    per_sample_s: float | None
    per_batch_s: float
    waiting: float | None  # of its time: on a disk, a network or a lock
    waiting_for_threads: float | None


class FeederReport(Struct):
    """A loader that a loop's steps read beside its own."""

    where: str | None
    dataset: str | None
    workers: list[WorkerReport]
    data_parts: list[DataPartReport]


class LoopReport(Struct):
    """One loop of one rank."""

    kind: LoopKind
    main: bool
    steps: int
    steps_inferred: bool
    others: bool
    samples: int | None
    samples_inferred: bool
    optimizer_steps: int | None
    accumulation: int
    phases: dict[str, PhaseReport]
    passes: list[EpochReport]
    workers: list[WorkerReport]
    where: str | None
    dataset: str | None
    wall_s: float
    pass_count: int
    samples_per_s: float | None
    step_s: StepReport
    phase_step_s: dict[str, float]
    estimated_steps: int
    host_only_steps: int
    utilization: Utilization | None
    ceiling: Ceiling | None
    pause_s: dict[str, float]
    interrupted_s: dict[str, float]
    lines: list[LineReport]
    batch_bytes: int | None
    copy_bytes_per_s: float | None
    other_loaders: list[FeederReport]
    data_parts: list[DataPartReport]
    batch: list[TensorInfo]
    tokens: int | None
    tokens_per_s: float | None
    padding: float | None
    flops_per_step: float | None
    mfu: float | None
    compute: Compute | None
    modules: list[ModuleReport] = []
    model_lines: list[ModelLineReport] = []

    @property
    def mark(self) -> str:
        """What goes before each of its costs."""
        return "~" if self.estimated_steps else ""


class ActivityReport(Struct):
    """What one worker is doing."""

    id: int
    activity: str


class NowReport(Struct):
    """What a rank that has not ended is doing, or was when its recording stopped short."""

    phase: str
    where: str | None
    for_s: float
    awaited_worker: int | None
    workers: list[ActivityReport]


class MemoryReport(Struct):
    """A device's memory as torch counts it, in bytes."""

    allocated: int | None
    peak_allocated: int | None
    reserved: int | None
    limit: int | None
    free: int | None
    room: int | None
    step_peak: int | None
    step_peak_exact: bool | None
    peak_phase: str | None
    parts: MemoryParts | None
    phase_peaks: dict[str, int]
    batch_size: int | None
    fitting_batch_size: int | None


class DriverReport(Struct):
    """What the driver says of a device."""

    source: str
    mean_utilization: float | None
    throttled_s: dict[str, float]
    latest: dict[str, object]  # the figures of a DriverReading


class LoggedReport(Struct):
    """The values that were logged under one name."""

    last: float | None  # also None if it is not finite
    min: float | None
    max: float | None
    not_finite: int
    source: str  # the script, or what steptop took them from


class CollectiveReport(Struct):
    """All the calls of one collective from one line."""

    name: str
    source: str | None
    where: str | None
    calls: int | None
    bytes: int | None
    exposed_s: float | None
    time_s: float | None


class CommunicationReport(Struct):
    """A rank's collectives, and how long they held it up."""

    total_s: float | None
    exposed_s: float
    partial: bool
    calls_estimated: bool
    wrapper: str | None
    collectives: list[CollectiveReport]


class RankReport(Struct):
    """One training process."""

    rank: int
    device: str
    wall_s: float
    phases: dict[str, PhaseReport]
    unaccounted_s: float
    utilization: Utilization | None
    loops: list[LoopReport]
    host: str | None
    world_size: int
    device_name: str | None
    timing: str
    untimed_devices: list[str]
    probes_off: dict[str, str]
    python: str | None
    torch: str | None
    threads: int
    restarts: int
    step: int
    error: str | None
    now: NowReport | None
    lines: list[LineReport]
    device_memory: MemoryReport | None
    driver: DriverReport | None
    communication: CommunicationReport | None
    logged: dict[str, LoggedReport]
    optimizer: dict[str, LoggedReport]
    operators: list[OperationReport]
    kernels: list[OperationReport]
    profile: ProfileReport | None


class HostReport(Struct):
    """One machine."""

    host: str | None
    platform: str | None
    status: str
    ranks: list[int]
    cores: float | None
    mean_cpu: float | None
    peak_memory: int | None
    memory_limit: int | None
    oom_kills: int | None


class Report(Struct):
    """A whole run."""

    status: str
    exit_code: int | None
    stepped_aside: str | None
    id: str | None
    name: str | None
    command: list[str] | None
    started_at: float | None
    version: str | None
    duration_s: float | None
    overhead_s: float | None
    failure: Postmortem | None
    progress: Progress | None
    budget: RunBudget | None
    samples_per_s: float | None
    tokens_per_s: float | None
    hosts: list[HostReport]
    ranks: list[RankReport]
    findings: list[Finding]
    not_judged: list[str]
    notices: list[str]
    limits_met: list[str]
    settings: Settings
    is_trace: bool

    @property
    def member(self) -> str:
        """What to call each of ``ranks``. A sweep's processes are no ranks of one job."""
        return "rank" if any(rank.world_size > 1 for rank in self.ranks) else "process"


def cost_s(scope: RankReport | LoopReport, phase: str) -> float:
    return scope.phases.get(phase, PhaseReport()).cost_s


def for_json(value: object) -> Any:
    """Plain values that are fit for strict JSON: NaN and infinity become None."""
    return json.loads(json.dumps(value, default=_fields), parse_constant=lambda _: None)


def _fields(value: object) -> object:
    if hasattr(value, "as_dict"):
        return value.as_dict()
    return asdict(value) if isinstance(value, Struct) else getattr(value, "__dict__", str(value))
