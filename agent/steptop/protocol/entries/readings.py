"""What the collector's sensors read from the system and the driver."""

from __future__ import annotations

from steptop.protocol.entries.packed import Packed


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
