"""The figures of a device and of a host, the most telling first, so that a low box can cut them."""

from __future__ import annotations

from steptop import units
from steptop.model.memory import DeviceUse
from steptop.protocol.entries import DeviceMemory, DriverReading, SystemReading
from steptop_tui.drawing.bars import meter
from steptop_tui.drawing.boxes import FRAME, box, facts, message_box
from steptop_tui.drawing.layout import joined, spread
from steptop_tui.drawing.rows import Block, Row, dim, gap, text
from steptop_tui.figures.device import Device
from steptop_tui.views.base import Area
from steptop_tui.views.numbers import out_of, value, with_unit

LABEL = 8
_FIGURE = 22  # columns kept free of the meter
_IDLE_CAUSES = {"data": "data", "host": "host code", "launch": "launching", "epochs": "epoch ends"}
Fact = tuple[str, str | Row]

DEVICE_TERMS = (
    ("busy", "How much of the loop's time the device worked: an estimate (~), and the range that "
     "the timing proves. The estimate rests on the driver or a profile. Without either, only the "
     "range shows unless the timing alone is good to 10 points."),
    ("driver", "The driver's latest utilization figure, for all processes, as nvidia-smi shows."),
    ("idle", "The rest of the device's time, by what it waited for."),
    ("memory", "Of a device: a step's peak, out of the limit. Of the host: the "
     "job's processes together, shared pages counted once."),
    ("cpu", "Cores that the job keeps busy, out of those that its affinity and quota allow."),
)  # fmt: skip


def device_box(device: Device, area: Area, brief: bool = False) -> Block:
    """``brief`` leaves out the details, and what is unknown unless it is busy time or memory."""
    pairs = _device_facts(device, area.width - FRAME - LABEL)
    if brief:
        rest = [pair for pair in pairs[2:] if pair[0] not in ("batch", "held")]
        pairs = pairs[:2] + [pair for pair in rest if pair[1] != units.DASH]
    title = [text("Device", "bold"), gap(), dim(device.model or device.name)]
    foot = [dim("busy includes waits for other ranks")] if device.communicates else []
    return box(title, facts(pairs, LABEL), area.width, area.height, foot=foot or _age(area))


def host_box(system: SystemReading | None, threads: int, area: Area) -> Block:
    if area.run.is_trace:
        return message_box("Host", "", "A trace has no readings of the machine.", *area[:2])
    pairs = _host_facts(system or SystemReading(), threads, area.width - FRAME - LABEL)
    return box("Host", facts(pairs, LABEL), area.width, area.height, foot=_age(area))


def _age(area: Area) -> Row:
    return [dim("last readings")] if area.run.status and not area.run.is_trace else []


def _metered(words: str, used: float | None, limit: float | None, width: int) -> Row:
    if used is None or not limit or len(words) > _FIGURE:
        return [text(words)]
    return spread([text(words)], meter(used / limit, width - _FIGURE), width)


def _device_facts(device: Device, width: int) -> list[Fact]:
    busy = device.busy
    memory = device.memory or DeviceMemory(0)
    driver = device.driver or DriverReading(0, "")
    used = memory.allocated if device.memory else driver.memory_used
    used, estimated = (memory.step.peak, not memory.step.exact) if memory.step else (used, False)
    limit = memory.limit or driver.memory_total
    words = "- (not timed)" if device.timing == "untimed" else units.DASH
    if busy:
        spread_words = f"{round(busy.low * 100)}-{round(busy.high * 100)}"
        estimate = units.share(busy.estimate)
        words = f"{spread_words}%" if busy.estimate is None else f"~{estimate} ({spread_words})"
        words = estimate if busy.is_exact else words
    source = f" by {driver.source}" if driver.source else ""
    by_driver = _metered(units.share(driver.utilization) + source, driver.utilization, 1, width)
    pairs: list[Fact] = [
        ("busy", _metered(words, busy.estimate if busy else None, 1, width)),
        ("memory", _metered(units.about(out_of(used, limit), estimated), used, limit, width)),
        ("idle", joined(_idle(device), width) or units.DASH),
        ("driver", units.DASH if driver.utilization is None else by_driver),
        ("batch", _batch(device)),
        ("held", f"{units.size(memory.reserved)} reserved by torch" if memory.reserved else "-"),
    ]
    if device.use and device.use.step:
        pairs.append(("room", _room(device.use, width)))
    if device.untimed:
        pairs.insert(2, ("untimed", [text(", ".join(device.untimed), "warning")]))
    return pairs + (_driver_facts(driver, width) if device.driver else [])


def _idle(device: Device) -> list[Row]:
    if device.busy is None or device.busy.idle is None:
        return []
    causes = sorted(device.busy.idle.items(), key=lambda item: -item[1])
    mark = "" if device.busy.is_exact else "~"
    return [
        [text(f"{mark}{units.share(share)} "), dim(_IDLE_CAUSES.get(cause, cause))]
        for cause, share in causes
        if share >= 0.005
    ] or [[text("under 1%")]]


def _room(use: DeviceUse, width: int) -> Row:
    fits = [dim(f"for a batch of ~{use.larger_batch:,}")] if use.larger_batch else []
    return joined([[text(units.size(use.room))], fits], width, dim(", "))


def _batch(device: Device) -> str:
    rate = f", copied at {value(device.copy_per_s, 'bytes/s')}" if device.copy_per_s else ""
    return units.size(device.batch_bytes) + rate


def _driver_facts(driver: DriverReading, width: int) -> list[Fact]:
    power = with_unit(driver.power_w, " W") + _limit(driver.power_limit_w, " W")
    clock = with_unit(driver.clock_mhz, " MHz") + _limit(driver.max_clock_mhz, " MHz")
    others = units.DASH
    if driver.other_processes is not None:
        others = units.counted(driver.other_processes, "process", "processes")
        others += f", {units.size(driver.other_memory)}" if driver.other_memory else ""
    pairs: list[Fact] = [
        ("power", _metered(power, driver.power_w, driver.power_limit_w, width)),
        ("heat", with_unit(driver.temperature_c, " C")),
        ("clock", _metered(clock, driver.clock_mhz, driver.max_clock_mhz, width)),
        ("others", others),
    ]
    if driver.own_utilization is not None:
        pairs.insert(0, ("own", f"{units.share(driver.own_utilization)} by {driver.source}"))
    if driver.throttle_reasons:
        pairs.insert(0, ("slowed", [text(", ".join(driver.throttle_reasons), "warning")]))
    return pairs


def _limit(amount: float | None, unit: str) -> str:
    return f" / {amount:.0f}{unit}" if amount else ""


def _host_facts(system: SystemReading, threads: int, width: int) -> list[Fact]:
    cpu = value(system.cpu, "cores") + (f" / {system.cores:.3g} cores" if system.cores else "")
    memory, shm = (system.memory, system.memory_limit), (system.shm_used, system.shm_limit)
    queued = f"{threads} in torch, {value(system.run_queue, 'cores')} queued for a core"
    pairs: list[Fact] = [
        ("cpu", _metered(cpu, system.cpu, system.cores, width)),
        ("memory", _metered(out_of(*memory), *memory, width)),
        ("shm", _metered(out_of(*shm), *shm, width)),
        ("reads", value(system.read_per_s, "bytes/s")),
        (
            "free",
            units.size(system.memory_available) + " of memory" * bool(system.memory_available),
        ),
        ("machine", with_unit(system.machine_cpu, " cores busy", 1)),
        ("threads", queued if len(queued) <= width else f"{threads} in torch"),
    ]
    if system.quota_throttled:
        pairs.append(("quota", f"met in {units.share(system.quota_throttled)} of periods"))
    if system.oom_kills:
        pairs.insert(2, ("killed", [text(f"{system.oom_kills} for lack of memory", "critical")]))
    return pairs
