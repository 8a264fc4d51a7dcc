"""The workloads of advice.py. Times are for one batch."""

from dataclasses import dataclass, field


def grid(counts, **others):
    """Each number of workers, with and without persistence."""
    return [
        {"num_workers": count, "persistent_workers": kept, **others}
        for count in counts
        for kept in ((False, True) if count else (False,))
    ]


@dataclass(frozen=True)
class Workload:
    settings: dict = field(default_factory=dict)  # of the loader as written
    wait_s: float = 0.0
    cpu_s: float = 0.0
    connect_s: float = 0.0  # in each worker as it starts
    sharing: str | None = None
    device: str = "cpu"
    # A shared machine's speed drifts by half, so the step's work is given as CPU time.
    step_cpu_s: float = 0.014
    width: int = 16
    depth: int = 1
    threads: int = 1
    batches: int = 40
    epochs: int = 3
    faults: tuple = ()  # in the code, each named by the rule that should find it
    sweep: list = field(default_factory=lambda: grid([0, 1, 2, 4, 8]))


SIM = {"device": "sim", "width": 512, "step_cpu_s": 0.0}
REAL_ARITHMETIC = {"width": 768, "depth": 5, "step_cpu_s": 0.0}

WORKLOADS = {
    "io-bound": Workload(wait_s=0.045),
    "cpu-bound": Workload(cpu_s=0.03),
    "threaded-step": Workload({"num_workers": 8}, cpu_s=0.008, threads=2, **REAL_ARITHMETIC),
    "uneven-io": Workload({"num_workers": 1}, wait_s=0.025, faults=("slow-sample",)),
    "startup-bound": Workload({"num_workers": 2}, wait_s=0.02, connect_s=1.1, batches=30),
    "teardown-bound": Workload(
        {"num_workers": 1, "multiprocessing_context": "spawn"},
        wait_s=0.01,
        sharing="file_system",
        epochs=2,
        sweep=grid([0, 1], multiprocessing_context="spawn")
        + grid([1, 2], multiprocessing_context="fork"),
    ),
    "device-starved": Workload(wait_s=0.1, batches=24, epochs=2, **SIM),
    "device-optimal": Workload(wait_s=0.015, batches=30, epochs=2, **SIM),
    "cpu-optimal": Workload({"num_workers": 1, "persistent_workers": True}, wait_s=0.004),
    "restarted": Workload({"num_workers": 1}, epochs=2, faults=("loader-restarted",), sweep=[]),
    "read-back": Workload(
        batches=45, epochs=2, faults=("sync-stall", "slow-code"), sweep=[], **SIM
    ),
    "slow-line": Workload(faults=("slow-code",), sweep=[]),
}
