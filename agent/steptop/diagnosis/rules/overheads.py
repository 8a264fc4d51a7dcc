"""Time that the training process spends on things other than the model and its data."""

from __future__ import annotations

import math
from collections.abc import Iterator

from steptop import units
from steptop.diagnosis import predict
from steptop.diagnosis.finding import Finding
from steptop.diagnosis.rules.advice import Snippet
from steptop.diagnosis.rules.base import LINE_SHARE, Threshold, rule
from steptop.diagnosis.rules.context import RuleContext
from steptop.diagnosis.rules.data_wait import Wait, waits
from steptop.diagnosis.rules.evidence import seconds
from steptop.diagnosis.rules.lines import own_us
from steptop.protocol import phases

RARER_SAVES = 5
LEAST_OF_A_BATCH = 0.25
_GC_SYMPTOMS = (
    "slow-code", "input-bound", "slow-sample", "slow-worker", "slow-collate", "slow-evaluation",
)  # fmt: skip


@rule(
    "gc-pauses",
    LINE_SHARE,
    explains=_GC_SYMPTOMS,
    precedes=("slow-code", "launch-bound", "slowdown"),
)
def gc_pauses(case: RuleContext) -> Iterator[Finding]:
    """Python's garbage collector stops the training thread. A full collection visits every object
    that the process holds, so it is slow beside a large dataset of lists and dictionaries. Time
    that is nearly all one collection is not reported.

    If your code calls `gc.collect()`, the finding points at that line: tensors are freed without it
    unless they are part of a reference cycle. Otherwise `gc.freeze()` after setup takes the
    long-lived objects out of later collections, and a higher threshold makes those rarer.

    A collection that falls in the making of a batch, here or in a worker, looks like a slow sample.
    Where collections explain most of the wait for data, this finding stands for that wait.
    """
    fetching = {wait.loop.id: wait for wait in waits(case, "gc-pauses") if _collecting_us(wait)}
    for loop in case.costed_loops:
        wait = fetching.get(loop.id)
        if wait and wait.loader.num_workers and _makers_collecting_us(wait):
            yield _workers_collect(case, wait)
            wait = None
        paused_us = lost_us = sum(line.host_us for line in loop.gc.values())
        if case.on_device:  # a pause costs nothing while the device has work
            lost_us = min(lost_us, loop.busy.total_us - loop.busy.low_us)
        if not case.matters(lost_us, loop.cost_us, case.limits["gc-pauses"]):
            continue
        site, line = max(loop.gc.items(), key=lambda item: item[1].host_us)
        if 4 * (paused_us - line.max_us) < paused_us:
            continue
        site = site or (_collecting_line(case, wait) if wait else 0)
        saved_us = lost_us * line.host_us / paused_us
        each = units.duration_us(line.host_us / max(line.count, 1))
        phase = phases.DATA if wait else phases.OTHER
        yield case.finding(
            f"Garbage collection takes {'up to ' if case.on_device else ''}{case.loss(lost_us)}.",
            "Remove this gc.collect(), or call it once an epoch."
            if site
            else "Call gc.freeze() after setup, and raise the collector's threshold.",
            site=site or loop.site,
            subject=case.subject(loop) if wait else case.host.where(site or loop.site) or "",
            lost_us=lost_us,
            gain=predict.gain_from_shorter_steps(case.rank, loop, phase, saved_us)
            if site and not case.on_device
            else None,
            condition="without these collections",
            cause=f"{'This line ran' if site else 'Python started'} "
            f"{units.counted(line.count, 'collection')} of {each} each.",
            change=None if site else Snippet.RARER_COLLECTIONS,
            catch="Tensors in reference cycles are freed later, so peak memory may rise."
            if site
            else "Reference cycles are freed later, and those among the frozen objects never.",
            evidence={"collections": line.count, "explicit": bool(site)},
        )


def _collecting_us(wait: Wait) -> float:
    """The wait for data that collections cause, if that is most of it."""
    if 2 * wait.loop.data_gc_us >= wait.lost_us:
        return min(wait.loop.data_gc_us, wait.lost_us)
    return _makers_collecting_us(wait)


def _makers_collecting_us(wait: Wait) -> float:
    makers = wait.makers.values()
    gc_us, wall_us = sum(m.gc_us for m in makers), sum(m.wall_us for m in makers)
    if not gc_us or gc_us < LEAST_OF_A_BATCH * wall_us:
        return 0.0
    rest_us = (wall_us - gc_us) / sum(maker.batches for maker in makers)
    lost_us = min(gc_us, wait.lost_us - wait.left_us(rest_us))
    return lost_us if 2 * lost_us >= wait.lost_us else 0.0


def _collecting_line(case: RuleContext, wait: Wait) -> int:
    sites = (line.site for part in wait.parts for line in (part, *part.lines))
    return next((site for site in sites if "gc.collect(" in case.code(site)), 0)


def _workers_collect(case: RuleContext, wait: Wait) -> Finding:
    lost_us, makers = _makers_collecting_us(wait), wait.makers.values()
    share = sum(m.gc_us for m in makers) / sum(m.wall_us for m in makers)
    site = _collecting_line(case, wait)
    return case.finding(
        f"The model waits for garbage collection in the workers: {case.loss(lost_us, wait.loop)}.",
        "Remove this gc.collect()."
        if site
        else "Call gc.freeze() in a worker_init_fn, and raise the collector's threshold there.",
        site=site or wait.source.site,
        subject=case.subject(wait.loop),
        lost_us=lost_us,
        cause=f"Collections take {units.share(share)} of the time in which they make batches.",
        catch="Reference cycles are freed later, so the workers' memory may rise.",
        evidence={"explicit": bool(site), "in_workers": True},
    )


@rule("checkpoint-stall", Threshold(0.25, "share", "of the loops' cost"))
def checkpoint_stall(case: RuleContext) -> Iterator[Finding]:
    """Training stands still while checkpoints are written. A single save is never reported.

    Save in the background: copy the state to the CPU and write that copy from a thread, or use
    `torch.distributed.checkpoint.async_save`. If you save less often instead, still save the best
    model and the last one.
    """
    saving, loops = case.rank.phases.get(phases.CHECKPOINT), case.rank.loops.values()
    loops_us = sum(loop.cost_us for loop in loops if loop.kind != "load")
    if not saving or not loops_us:
        return
    if not case.matters(saving.cost_us, loops_us, case.limits["checkpoint-stall"]):
        return
    saves = [
        (site, line)
        for lines in (case.rank.lines, *(loop.lines for loop in loops))
        for site, line in lines.items()
        if line.phase == phases.CHECKPOINT and line.count > 1
    ]
    lost_us, count = sum(own_us(line) for _, line in saves), sum(line.count for _, line in saves)
    if not case.matters(lost_us, loops_us, case.limits["checkpoint-stall"]):
        return
    site, line = max(saves, key=lambda item: item[1].cost_us)
    kept = math.ceil(line.count / RARER_SAVES) / line.count
    yield case.finding(
        f"Saving checkpoints takes {case.loss(lost_us)}.",
        "Write a copy of the state in the background or to a faster disk, or save less often.",
        site=site,
        lost_us=lost_us,
        gain=predict.gain_from_saving(case.rank, {phases.CHECKPOINT: own_us(line) * (1 - kept)}),
        cause=f"Training stood still for {count:,} saves, "
        f"{units.duration_us(lost_us / count)} each.",
        condition="with a fifth of the saves",
        catch="If you skip saves, never skip the best or the last, and a crash loses more work. "
        "Wait for a background save before the script ends.",
        evidence={"saves": count, "each_s": seconds(lost_us / count)},
    )


@rule("recompiles", Threshold(5, "number", "compilations of one function"), precedes=("slowdown",))
def recompiles(case: RuleContext) -> Iterator[Finding]:
    """`torch.compile` keeps compiling the same function, because a shape or a Python value that it
    was specialized on keeps changing. After eight versions PyTorch gives up by default, and runs
    new cases uncompiled.

    A few compilations are normal: for training, for evaluation and for a short last batch.
    `TORCH_LOGS=recompiles` prints the reason for each.
    """
    first_step_us = case.rank.first_step_us
    again = {
        site: compiles
        for site, compiles in case.rank.compiles.items()
        if compiles.count >= case.limits["recompiles"]
        if first_step_us is not None and compiles.last_at_us > first_step_us
    }
    if not again:
        return
    site, worst = max(again.items(), key=lambda item: item[1].total_us - item[1].first_us)
    lost_us = sum(compiles.total_us - compiles.first_us for compiles in again.values())
    yield case.finding(
        f"{worst.function} was compiled {worst.count} times, which cost {case.loss(lost_us)}.",
        "Compile with dynamic=True, or pad inputs to a few shapes. "
        "Pass changing numbers as tensors.",
        site=worst.caller or site,
        subject="",
        lost_us=lost_us,
        gain=predict.gain_from_saving(case.rank, {phases.COMPILE: lost_us}),
        cause=f"The last reason was: {worst.reason}"
        if worst.reason
        else "Its inputs keep changing.",
        condition="with one compilation",
        catch="Padding changes the results unless it is masked. "
        "Code for dynamic shapes can be slower, and may round differently.",
        evidence={
            "function": worst.function,
            "defined_at": case.host.where(site),
            "compilations": worst.count,
            "functions": len(again),
            "reason": worst.reason,
        },
    )


@rule("anomaly-mode", overrides=("launch-bound",), precedes=("sync-stall", "tiny-operations"))
def anomaly_mode(case: RuleContext) -> Iterator[Finding]:
    """Autograd's anomaly detection is on. It records a stack trace for every operation in forward
    and checks every gradient for NaN, which makes a device wait each time. It is a tool for finding
    one bug, and is easily left on.

    Its cost lies inside forward and backward, so the finding gives those as an upper bound.
    """
    if seen := case.rank.observed.get("anomaly-mode"):
        slowed = (case.rank.phases.get(name) for name in (phases.FORWARD, phases.BACKWARD))
        slowed_us = sum(times.cost_us for times in slowed if times)
        yield case.finding(
            "Anomaly detection is on.",
            "Turn it off where the script turns it on, unless you are hunting a NaN.",
            detail=f"It slows forward and backward, which took {case.loss(slowed_us)}."
            if slowed_us
            else "",
            site=seen.site,
            subject="",
            cause="Autograd records a stack trace for each operation and checks each gradient.",
            change=Snippet.ANOMALY_MODE_OFF,
            catch="A NaN in backward no longer raises an error at its source.",
            evidence={"lost_at_most_s": seconds(slowed_us)},
        )
