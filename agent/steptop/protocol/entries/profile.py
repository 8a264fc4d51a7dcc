"""What torch.profiler saw."""

from __future__ import annotations

from typing import Literal

from steptop.protocol.entries.packed import Packed


class Profiling(Packed, tag=77):
    """The time for which torch.profiler ran on request, and the median step around it."""

    rank: int
    from_us: int
    to_us: int | None = None  # None while it runs
    before_us: int | None = None
    after_us: int | None = None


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
