"""Resources that rise steadily, and when they will run out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from steptop import units
from steptop.diagnosis.finding import Finding, Severity
from steptop.diagnosis.rules import holders
from steptop.diagnosis.rules.advice import WORKERS_CATCH, sentences
from steptop.diagnosis.rules.base import Threshold, rule
from steptop.diagnosis.rules.context import RuleContext
from steptop.diagnosis.rules.evidence import Measure, size
from steptop.model import metrics
from steptop.model.memory import device_use
from steptop.model.state import Held, LoopState, MemoryFailure
from steptop.model.stats import Series

STEADY_RISE = Threshold(5, "seconds", "of steady rise after the first step")
PARTS = 5
WARM_UP = 6  # times STEADY_RISE
LEAST_BYTES = 64_000_000
LEAST_GRAPH_BYTES = 8_000_000
LEAST_GRAPHS = 30  # fewer may be losses that are summed for one backward pass
LEAST_FILES = 50
SOON_S = 600
SHARED_MEMORY_HORIZON_S = 6 * 3600
NEARLY_FULL = 0.9
_SHM = "/dev/shm (docker run --shm-size=8g)"

Level = tuple[int, float]


@dataclass(frozen=True)
class Rise:
    """A steady rise in a series of readings."""

    amount: float
    per_s: float
    now: float
    since_us: int = 0
    ongoing: bool = True  # as far as the readings show

    def left_s(self, room: float | None) -> float | None:
        return None if room is None else max(0.0, room / self.per_s)


def rise(
    case: RuleContext,
    name: str,
    series: Series | None,
    least: float,
    since_us: int = 0,
    patience: float = 1,
) -> Rise | None:
    """A rise that went on to the latest step, in the latest readings or over half of the run.

    It must have lasted ``patience`` times the threshold of the rule ``name``.
    """
    if series is None or not series.coarse or case.rank.first_step_us is None:
        return None
    since_us = max(since_us, case.rank.first_step_us)
    until_us = max(loop.last_step_us for loop in case.rank.loops.values())
    recent = [point for point in series.recent if since_us <= point[0] <= until_us]
    windows = [recent, recent[len(recent) // 2 :]]
    if series.recent[0][0] > since_us:
        older = series.coarse[len(series.coarse) // 2 :]
        windows.append(
            [(point.at_us, point.low) for point in older if since_us <= point.at_us <= until_us]
        )
    rises = (_steady(window, least, patience * case.limits[name] * 1e6) for window in windows)
    return next(filter(None, rises), None)


def _steady(readings: list[Level], least: float, shortest_us: float) -> Rise | None:
    count = len(readings)
    if count < PARTS or readings[-1][1] - readings[0][1] < least:
        return None
    elapsed_us = readings[-1][0] - readings[0][0]
    if elapsed_us * count / (count - 1) < shortest_us:  # each reading stands for one interval
        return None
    # A leak lifts the floor, whatever comes and goes above it.
    parts = (readings[count * n // PARTS : count * (n + 1) // PARTS] for n in range(PARTS))
    lows = [min(part, key=lambda point: point[1]) for part in parts]
    amount = lows[-1][1] - lows[0][1]
    if amount < least or any(b[1] - a[1] < amount / (PARTS - 1) / 3 for a, b in pairwise(lows)):
        return None
    return Rise(amount, amount / (lows[-1][0] - lows[0][0]) * 1e6, readings[-1][1], lows[1][0])


def _outlook(case: RuleContext, left_s: float | None) -> tuple[str, Severity]:
    if left_s is None:
        return "", "warning"
    if case.host.ended:
        return f", and would have met the limit in {units.duration(left_s)}", "warning"
    severity: Severity = "critical" if left_s < SOON_S else "warning"
    return f", and will meet the limit in about {units.duration(left_s)}", severity


def _rate(per_s: float) -> str:
    return f"{units.size(per_s)} a second" if per_s >= 1e6 else f"{units.size(per_s * 60)} a minute"


def _time_left(left_s: float | None) -> Measure:
    return Measure(left_s and round(left_s, 1), "seconds")


_KEPT_TENSORS = (
    "Look for tensors that are kept from step to step, such as a list of losses, each of which "
    "holds its graph. Of one that is only logged, keep its .item().",
    "A tensor that a later backward goes through must keep its graph. "
    "A buffer that is meant to fill up looks like a leak until it is full.",
)
_MEMORY_ADVICE = {
    "job": _KEPT_TENSORS,
    "device": _KEPT_TENSORS,
    "pinned": (
        "Look for batches of a loader with pin_memory=True that are kept, and keep a .clone() of "
        "them instead. If their shapes vary, pad them to a few sizes.",
        "torch keeps the pinned blocks that it has freed, to use them again.",
    ),
    "workers": (
        "Keep the dataset's index in NumPy arrays or tensors: reading a Python list or dict makes "
        "each worker copy it. Look for a cache in the dataset, too.",
        "The array must not have dtype=object, and pads strings to the longest.",
    ),
}
_PLACES = {
    "job": ("The training process's memory", "private"),
    "workers": ("The workers' private memory", "workers_private"),
    "device": ("Device memory", "device_allocated"),
}


@rule("memory-growth", STEADY_RISE, precedes=("slowdown", "gc-pauses"))
def memory_growth(case: RuleContext) -> Iterator[Finding]:
    """Memory keeps rising in the training process, in its workers or on the device. The finding
    gives the rate, and the time left until the machine's, cgroup's or device's limit. It is
    critical when that is under ten minutes, and goes away when the rise stops.

    While memory rises, steptop looks through the script's variables, and names one that grows
    along with it: a list, a cache, or a tensor that keeps the graphs of earlier steps. Kept graphs
    are told at once, and stay in the report. A buffer, a dataset's cache or an evaluation's results
    that will fit when they are complete are only information.

    The rise must be at least 64 MB, or 8 MB with kept graphs. In the training process, one that no
    variable explains must last six times as long, or double the memory: a healthy job's allocator
    also grows at first. Pinned memory counts, and mapped files do not. For workers only private
    pages do: those they have allocated, or copied from the parent by touching Python objects.
    """
    loop = case.rank.loops.get(case.rank.current_loop)
    for place in _PLACES if loop else ():
        if loop and (seen := _growth(case, loop, place)):
            # A Mac counts the GPU's memory as the process's too.
            unified = place == "job" and case.rank.info.device.startswith("mps")
            on_device = _growth(case, loop, "device") if unified else None
            if not on_device or 2 * on_device[0].per_s < seen[0].per_s:
                yield _growth_finding(case, loop, place, *seen)


def _growth(case: RuleContext, loop: LoopState, place: str) -> tuple[Rise, Held | None] | None:
    series, since_us = case.rank.series.get(_PLACES[place][1]), 0
    loader, passes = metrics.loader_of(case.rank, loop), metrics.recent_passes(case.rank, loop)
    if place == "workers" and passes and loader and not loader.persistent_workers:
        # New workers start from nothing, and take a moment to fill their queues.
        since_us = passes[-1].began_us + passes[-1].startup_us
    if found := rise(case, "memory-growth", series, LEAST_BYTES, since_us):
        held = holders.holder_in(case, place, found.since_us)
        if held or place != "job" or not _may_be_warm_up(case, series, found):
            return found, held
    if (held := holders.holder_in(case, place)) is None:
        return None
    holder = held.entry
    if holder.graph and holder.grown >= LEAST_GRAPH_BYTES and (holder.items or 0) >= LEAST_GRAPHS:
        per_s = holder.grown / max(holder.over_us, 1) * 1e6
        return Rise(holder.grown, per_s, (series and series.last) or 0, ongoing=False), held
    # A short run cannot show more than that it rose to the end.
    if case.host.ended and (
        found := rise(case, "memory-growth", series, LEAST_BYTES, since_us, patience=0)
    ):
        held = holders.holder_in(case, place, found.since_us)
        return (found, held) if held else None
    return None


def _may_be_warm_up(case: RuleContext, series: Series | None, found: Rise) -> bool:
    """malloc keeps freed blocks, and takes a while to have enough of them.

    glibc could say how much it keeps, but stops the job's allocations while it counts.
    """
    if 2 * found.amount >= found.now or _is_pinned(case, found):
        return False
    return not rise(case, "memory-growth", series, LEAST_BYTES, patience=WARM_UP)


def _is_pinned(case: RuleContext, found: Rise) -> bool:
    pinned = case.rank.series.get("pinned")
    return bool(rise(case, "memory-growth", pinned, found.amount / 2, patience=0))


def _room(case: RuleContext, place: str) -> float | None:
    if place == "device":  # it is a step's peak that meets the limit
        use = device_use(case.host, case.rank)
        return use.room if use else None
    system = case.host.system
    if system is None or system.memory_available is None:
        return None
    return system.memory_available / len(case.host.ranks)


def _growth_finding(
    case: RuleContext, loop: LoopState, place: str, found: Rise, held: Held | None
) -> Finding:
    room = _room(case, place) if found.ongoing else None
    left_s = found.left_s(room)
    outlook, severity = _outlook(case, left_s)
    is_pinned = place == "job" and _is_pinned(case, found)
    why = holders.Explanation("", *_MEMORY_ADVICE["pinned" if is_pinned else place])
    if held:
        loop = case.rank.loops.get(held.loop, loop)
        why = holders.explain(held.entry, loop)
        to_come = holders.still_to_come(case, held, found.per_s)
        if to_come is not None and room is not None and to_come < room:
            outlook, severity, left_s = ", and should level off within the limit", "info", None
    title = "Pinned memory" if is_pinned else _PLACES[place][0]
    now = f", to {units.size(found.now)}" if found.ongoing else " or more"
    return case.finding(
        f"{title} grows by {_rate(found.per_s)}{outlook}.",
        why.advice,
        severity=severity,
        site=(held and held.entry.site) or loop.site,
        subject=place,
        cause=sentences(why.cause, f"Memory rose by {units.size(found.amount)}{now}."),
        catch=why.catch,
        evidence={
            "in": place,
            "bytes": size(found.now or None),
            "bytes_per_s": round(found.per_s),
            "time_left_s": _time_left(left_s),
            "holder": held.entry.name if held else None,
            "pinned": is_pinned or bool(held and held.entry.pinned),
        },
    )


@rule("open-files", STEADY_RISE, overrides=("shared-memory",), precedes=("memory-growth",))
def open_files(case: RuleContext) -> Iterator[Finding]:
    """The training process holds more and more open files, and will fail with "Too many open files"
    or "received 0 items of ancdata". The rise must be at least 50 files.

    On Linux every tensor that comes from a worker holds one open for as long as it lives, so
    keeping batches, or only their labels, uses them up. Keep a `.clone()` instead. Raising
    `ulimit -n` only puts the failure off.
    """
    found = rise(case, "open-files", case.rank.series.get("open_files"), LEAST_FILES)
    loop = case.rank.loops.get(case.rank.current_loop)
    if found is None or loop is None:
        return
    limit = case.rank.open_files_limit
    left_s = found.left_s(limit - found.now if limit else None)
    outlook, severity = _outlook(case, left_s)
    from_workers = bool(loop.workers) and case.rank.info.sharing_strategy != "file_system"
    yield case.finding(
        f"Open files grow by {units.number(found.per_s * 60)} a minute{outlook}.",
        "Keep a .clone() of a batch's tensors, not the tensors, and close any files that you open."
        if from_workers
        else "Close the files and sockets that each step opens.",
        severity=severity,
        site=loop.site,
        subject="",
        cause=f"{found.now:,.0f} are open{f' of {limit:,} allowed' if limit else ''}."
        + (" Each tensor from a worker holds one while it lives." if from_workers else ""),
        evidence={
            "open_files": int(found.now),
            "limit": limit,
            "per_s": round(found.per_s, 2),
            "time_left_s": _time_left(left_s),
        },
    )


@rule("shared-memory", STEADY_RISE, per="host", precedes=("hang",))
def shared_memory(case: RuleContext) -> Iterator[Finding]:
    """`/dev/shm`, through which workers hand over their batches, has refused one, is 90% full, or
    is filling up fast enough to run out within six hours. A worker then raises an error, dies with
    a bus error, or loses the batch and leaves the job waiting for it. Docker gives a container only
    64 MB unless told otherwise.

    The figure is the whole machine's or container's, so another job may be the one that fills it.
    The rule is silent for a job without workers.
    """
    for peer in case.peers:
        errors = [each for each in peer.rank.memory_errors if each.entry.place == "shared"]
        if errors and peer.host is case.host:
            yield _refused_batch(peer, errors[0])
            return
    system, series = case.host.system, case.host.series.get("shm_used")
    loop = next((loop for loop in case.rank.loops.values() if loop.workers), None)
    if not (system and system.shm_limit and series and loop):
        return
    limit = system.shm_limit
    found = rise(case, "shared-memory", series, min(LEAST_BYTES, limit / 10))
    left_s = found.left_s(limit - found.now) if found else None
    used = found.now if found else max(value for _, value in series.recent)
    if found and left_s is not None and left_s < SHARED_MEMORY_HORIZON_S:
        outlook, severity = _outlook(case, left_s)
        catch = "Shared memory counts against the container's memory limit."
        headline = f"Shared memory fills by {_rate(found.per_s)}{outlook}."
        advice = f"Keep a .clone() of a batch's tensors, not the tensors, or enlarge {_SHM}."
    elif used >= NEARLY_FULL * limit:
        headline, severity = f"Shared memory has been {units.share(used / limit)} full.", "warning"
        advice = f"Enlarge {_SHM}, or use a smaller prefetch_factor or fewer workers."
        catch = WORKERS_CATCH
    else:
        return
    yield case.finding(
        headline,
        advice,
        severity=severity,
        site=loop.site,
        subject="",
        cause=f"/dev/shm held {units.size(used)} of {units.size(limit)}; batches live there.",
        catch=catch,
        evidence={"bytes": size(used), "limit": size(limit), "time_left_s": _time_left(left_s)},
    )


def _refused_batch(case: RuleContext, failure: MemoryFailure) -> Finding:
    error, loop, system = failure.entry, case.rank.loops.get(failure.loop), case.host.system
    limit = system.shm_limit if system else None
    headline = "Shared memory ran out: a worker could not hand over its batch."
    if error.worker is not None:
        headline = f"Shared memory ran out: worker {error.worker} has lost a batch."
    batch = (
        f"An earlier one took {units.size(loop.batch_bytes)}." if loop and loop.batch_bytes else ""
    )
    return case.finding(
        headline,
        f"Enlarge {_SHM}, or use a smaller prefetch_factor, fewer workers or none.",
        severity="critical",
        site=(loop and loop.site) or error.site,
        subject="",
        cause=sentences(
            f"/dev/shm holds {units.size(limit)}, for all batches under way." if limit else "",
            batch,
        ),
        catch=WORKERS_CATCH,
        evidence={"limit": size(limit), "worker": error.worker, "error": error.message},
    )
