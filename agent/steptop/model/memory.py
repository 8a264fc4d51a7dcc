"""A device's memory over a run: its peak, the room that is left, and the batch that would fit."""

from __future__ import annotations

from dataclasses import dataclass

from steptop.model import metrics
from steptop.model.state import HostState, RankState
from steptop.protocol import phases
from steptop.protocol.entries import StepMemory

SPARE = 0.15  # of the capacity is left alone: for fragmentation, workspaces and a longer batch
UNSEEN = 1.5  # without a peak counter, a phase may go this far above its boundaries
FARTHEST = 256  # times the present batch: one size says little of a far larger one


@dataclass(frozen=True)
class DeviceUse:
    """In bytes. ``free`` is the driver's figure, and so allows for other processes."""

    peak: int | None
    reserved: int | None
    limit: int | None
    free: int | None
    room: int | None  # above the peak
    step: StepMemory | None  # the highest that was read
    batch_size: int | None
    fitting_batch_size: int | None  # an estimate, on the safe side

    @property
    def larger_batch(self) -> int | None:
        """The batch size that would fit, if that is more than the present one."""
        fitting = self.fitting_batch_size
        return fitting if fitting and fitting > (self.batch_size or 0) else None


def device_use(host: HostState, rank: RankState) -> DeviceUse | None:
    memory, step = rank.memory, rank.peak_step
    if memory is None:
        return None
    levels = rank.series["device_allocated"].coarse if "device_allocated" in rank.series else []
    known = [
        memory.peak,
        step.peak if step else None,
        *(point.high for point in levels if point.count),
    ]
    peak = max((round(size) for size in known if size is not None), default=None)
    free, capacity = _free(host, rank), memory.limit
    if free is not None and memory.reserved is not None:
        capacity = min(memory.reserved + free, capacity or memory.reserved + free)
    room = None if capacity is None or peak is None else max(capacity - peak, 0)
    batch_size, fitting = _batch_size(rank), None
    if step and batch_size and capacity and peak and not rank.memory_errors:
        fitting = _fitting(batch_size, step, peak, capacity, counted=memory.peak is not None)
    return DeviceUse(peak, memory.reserved, memory.limit, free, room, step, batch_size, fitting)


def _free(host: HostState, rank: RankState) -> int | None:
    driver = rank.driver
    if driver and driver.memory_total and driver.memory_used is not None:
        return max(driver.memory_total - driver.memory_used, 0)
    if rank.info.device.startswith("mps") and host.system:  # it shares the host's memory
        return host.system.memory_available
    return None


def _batch_size(rank: RankState) -> int | None:
    loop = metrics.main_loop(rank)
    if loop is None or not loop.samples or loop.steps < metrics.FEWEST_STEPS:
        return None
    loader = metrics.loader_of(rank, loop)
    return (loader and loader.batch_size) or max(round(loop.samples / loop.steps), 1)


def _fitting(batch_size: int, step: StepMemory, peak: int, capacity: int, counted: bool) -> int:
    """Takes all that is not the model's own to grow with the batch, and gradients to be whole."""
    fixed = step.parts.weights + step.parts.optimizer
    per_batch = max(peak - fixed - step.parts.gradients, step.batch_bytes, 1)
    fixed += max(step.parts.gradients, step.whole_gradients)
    if step.phase == phases.OPTIMIZER:  # its temporaries do not grow, and hide those of backward
        fixed, per_batch = step.peak, max(peak - step.peak + 2 * step.batch_bytes, 1)
    fitting = int(
        (capacity * (1 - SPARE) - fixed) / (per_batch * (1 if counted else UNSEEN)) * batch_size
    )
    fitting = min(fitting, FARTHEST * batch_size)
    unit = max(1 << max(fitting.bit_length() - 3, 0), 1)  # no more digits than it deserves
    return max(fitting // unit * unit, batch_size)
