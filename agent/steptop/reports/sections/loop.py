"""One loop: its speed, its phases and its epochs."""

from __future__ import annotations

from collections.abc import Iterator

from steptop.model.utilization import Utilization
from steptop.protocol import phases
from steptop.reports.document import Block, Heading, Table
from steptop.reports.schema import LineReport, LoopReport, RankReport, cost_s
from steptop.units import (
    DASH,
    about,
    counted,
    duration,
    factor,
    number,
    share,
    short_place,
    size,
)

SHOWN_EPOCHS = 6
NOTABLE_SHARE = 0.05
LONGER = 1.1  # a smaller factor is not worth a mention
_IDLE_CAUSES = {
    "data": "waiting for data",
    "host": "in host code",
    "launch": "launching",
    "epochs": "between epochs",
}


def heading(rank: RankReport, loop: LoopReport) -> Iterator[Block]:
    place = f" at {short_place(loop.where)}" if loop.where else ""
    name = "Others" if loop.others else f"{loop.kind.capitalize()} loop{place}"
    steps = about(counted(loop.steps, *_unit(loop)), loop.steps_inferred)
    noun = ("pass", "passes") if loop.kind == "eval" else ("epoch", "epochs")
    if loop.dataset or loop.pass_count > 1:  # without a loader, nothing shows where an epoch ends
        steps += f" in {counted(loop.pass_count, *noun)}"
    if loop.accumulation > 1:
        steps += f", {loop.accumulation} to a step"
    yield Heading(f"{name} on {rank.device}: {steps}")
    step, speed = loop.step_s, []
    if step.mean is not None:
        times_s = (("p95", step.p95 or 0), ("first", step.first or 0))
        longer = [f"{key} {duration(s)}" for key, s in times_s if s > LONGER * step.mean]
        spread = f" ({', '.join(longer)})" if longer else ""
        speed.append(f"A {_unit(loop)[0]} takes {duration(step.mean)}{spread}.")
    if loop.samples_per_s:
        speed.append(
            f"{about(number(loop.samples_per_s), loop.samples_inferred)} samples/s overall."
        )
    if speed:
        yield " ".join(speed)


def _unit(loop: LoopReport) -> tuple[str, str]:
    """As on the screen: where the script's own steps are updates, ours are called batches."""
    return ("batch", "batches") if loop.accumulation > 1 else ("step", "steps")


def phase_costs(rank: RankReport, loop: LoopReport) -> Iterator[Block]:
    untimed = loop.host_only_steps == loop.steps
    both_clocks = rank.device != "cpu" and not untimed
    mark, rows = loop.mark, []
    for name, times in loop.phases.items():
        each_s = loop.phase_step_s.get(name)
        part = times.cost_s / loop.wall_s if loop.wall_s else None
        row = [name, mark + duration(times.cost_s), share(part)]
        row.append(DASH if each_s is None else mark + duration(each_s))
        rows.append([*row, duration(times.host_s)] if both_clocks else row)
    header = ["phase", "host time" if untimed else "cost", "share", f"a {_unit(loop)[0]}"]
    yield Table([*header, "host time"] if both_clocks else header, rows)
    yield from lines_table(loop.lines, loop.wall_s)


def epochs(rank: RankReport, loop: LoopReport) -> Iterator[Block]:
    if all(epoch.startup_s + epoch.teardown_s < 0.1 for epoch in loop.passes):
        return
    rows = [
        [str(epoch.number)]
        + [number(getattr(epoch.loader, key, None)) for key in ("num_workers", "batch_size")]
        + [number(epoch.steps), duration(epoch.startup_s), duration(epoch.mean_step_s)]
        + [duration(epoch.teardown_s), duration(epoch.wall_s)]
        for epoch in loop.passes
    ]
    if len(rows) > SHOWN_EPOCHS:
        rows[SHOWN_EPOCHS // 2 : -SHOWN_EPOCHS // 2] = [["...", *[""] * 7]]
    one, many = _unit(loop)
    header = ["epoch", "workers", "batch", many, "startup", f"a {one}", "teardown", "total"]
    yield Table(header, rows)


def lines_table(lines: list[LineReport], whole_s: float) -> Iterator[Block]:
    notable = [
        line
        for line in lines
        if line.phase == phases.OTHER and line.cost_s >= NOTABLE_SHARE * whole_s
    ]
    rows = [
        [short_place(line.where), duration(line.cost_s), clipped(line.text or "")]
        for line in notable
    ]
    if rows:
        yield Table(["line", "cost", "code"], rows, (0, 2))


def clipped(text: str, width: int = 44) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def remarks(rank: RankReport, loop: LoopReport) -> Iterator[str]:
    if loop.others:
        yield "These are all the loops beyond the limit, taken together."
    if loop.steps_inferred:
        yield "~ steps are inferred from model calls; steptop.step() counts them exactly."
    if loop.estimated_steps:
        yield "~ marks costs that are estimated from the steps that were timed on the device."
    if loop.host_only_steps:
        steps = f"{number(loop.host_only_steps)} of {counted(loop.steps, 'step')}"
        yield f"The device was not timed in {steps}, so waits for it show where they happen."
    if used := loop.utilization:
        yield _busy(used, several=rank.world_size > 1)
    if loop.main and (best := loop.ceiling) and best.speedup >= LONGER:
        who = "model" if rank.device == "cpu" else "device"
        yield f"If the {who} never waited, this loop would be {factor(best.speedup)} as fast."
    copy_s = cost_s(loop, phases.TRANSFER)
    if loop.copy_bytes_per_s and copy_s >= NOTABLE_SHARE * loop.wall_s:
        rate = loop.mark + size(loop.copy_bytes_per_s)
        yield f"A batch is {size(loop.batch_bytes)}, copied at {rate}/s."
    # Between the epochs of an evaluation lies the main loop.
    leads = loop.main or loop.kind == "train"
    for parts_s, lead in ((loop.interrupted_s, "Inside epochs"), (loop.pause_s, "Between epochs")):
        pauses = sorted(parts_s.items(), key=lambda item: -item[1])
        total_s = sum(time_s for _, time_s in pauses)
        if leads and total_s > NOTABLE_SHARE * loop.wall_s:
            parts = [
                f"{why} {duration(time_s)}" for why, time_s in pauses if time_s > total_s / 100
            ]
            yield f"{lead}, it stood still for {duration(total_s)}: {', '.join(parts)}."
    if batches := sum(worker.batches for worker in loop.workers):
        each = duration(sum(worker.busy_s for worker in loop.workers) / batches)
        workers = counted(len(loop.workers), "worker")
        yield f"{workers} made {counted(batches, 'batch', 'batches')}, {each} each."


def _busy(used: Utilization, several: bool) -> str:
    bounds = f"{share(used.low)} to {share(used.high)}"
    waits = ", waits for other ranks included" if several else ""
    if used.is_exact:  # its idle gaps have a table
        return f"The device was busy {share(used.estimate)} of the time{waits}."
    if used.idle is None:
        return f"How busy the device was cannot be told closely: {bounds} of the time{waits}."
    causes = sorted(used.idle.items(), key=lambda item: -item[1])
    idle = [f"{share(part)} {_IDLE_CAUSES.get(why, why)}" for why, part in causes if part >= 0.01]
    by = f", by the {used.source}" if used.is_measured else ""
    rest = f" Idle: {', '.join(idle)}." if idle else ""
    return f"The device was busy ~{share(used.estimate)} of the time{by} ({bounds}){waits}.{rest}"
