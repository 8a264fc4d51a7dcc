"""Slow and needless work inside the model."""

from __future__ import annotations

import re
from collections.abc import Iterator

from steptop import units
from steptop.diagnosis import predict
from steptop.diagnosis.finding import Finding
from steptop.diagnosis.rules.base import LINE_SHARE, LOOP_SHARE, rule
from steptop.diagnosis.rules.context import RuleContext
from steptop.diagnosis.rules.evidence import seconds
from steptop.diagnosis.rules.lines import exposed_us
from steptop.model import metrics
from steptop.model.modules import ModuleCost, line_times_us, module_costs
from steptop.model.state import LoopState
from steptop.protocol import entries as e
from steptop.protocol import phases

MANY_RUNS = 100  # of a line in a step
TINY_US = 150  # for one of them
SURE_LOOKS = 2
OWN_LAUNCH_US = 10  # for a tensor; an optimizer that takes less must be batching them
_SAVED = 0.5  # by a type of half the size, by no gradient for the weights, or by batching
_SLICING = re.compile(r"[\w)]\[|\.(narrow|select)\(")
_RECURRENT = ("LSTM", "GRU", "RNN")
_BATCHING = {
    "setting": ("It was given foreach=False.", "Pass foreach=True or fused=True."),
    "groups": (
        "It batches within a parameter group, and nearly every tensor has its own.",
        "Put the parameters that share their settings in one group.",
    ),
    "class": (
        "It has no foreach or fused form.",
        "Use an optimizer of torch.optim with foreach=True, or write its update with "
        "torch._foreach_* functions.",
    ),
    "tensors": (
        "PyTorch batches by default only plain tensors that are all on the device.",
        "Pass foreach=True, or make all its parameters plain nn.Parameter on the device.",
    ),
}


@rule("tiny-operations", LINE_SHARE, explains=("slow-code",), overrides=("launch-bound",))
def tiny_operations(case: RuleContext) -> Iterator[Finding]:
    """A line in the model runs a hundred times a step or more, and does next to nothing each time.
    Its time is then the overhead of Python and of each operation, and backward pays that again.

    Stack samples give the line's time, and the runs are counted in a step or two. The time lost
    includes the line's part of its module's backward pass. On a device it is at most the time that
    the device stood idle.
    """
    for loop in case.costed_loops:
        steps, runs = loop.steps - 1, loop.inside.runs
        times_us = line_times_us(loop, phases.FORWARD)
        functions: dict[tuple[str, str], dict[int, float]] = {}
        for site, time_us in times_us.items():
            count, known = runs.get(site, 0), case.host.sites.get(site)
            if known and count >= MANY_RUNS and time_us <= TINY_US * count * steps:
                functions.setdefault((known.path, known.function), {})[site] = time_us
        for lines in functions.values():
            site, forward_us = next(iter(lines)), sum(lines.values())
            backward_us = _backward_of(case, loop, lines) * steps
            lost_us = exposed_us(case, loop, forward_us + backward_us)
            if case.matters(lost_us, metrics.steady_us(loop), case.limits["tiny-operations"]):
                each_us = lines[site] / steps / runs[site]
                yield case.finding(
                    f"A loop of tiny operations in the model takes {case.loss(lost_us, loop)}.",
                    "Replace the loop with a few operations on whole tensors: broadcasting, "
                    "indexing, torch.vmap, or a layer that takes the whole batch or sequence.",
                    site=site,
                    in_model=True,
                    lost_us=lost_us,
                    cause=f"`{case.code(site)}` runs {runs[site]:,} times a step, for "
                    f"{units.duration_us(each_us)} each.",
                    catch="Whole tensors need more memory, and may round differently.",
                    evidence={
                        "runs_per_step": runs[site],
                        "each_s": seconds(each_us),
                        "forward_s": seconds(forward_us),
                        "backward_s": seconds(backward_us),
                    },
                )


def _backward_of(case: RuleContext, loop: LoopState, lines: dict[int, float]) -> float:
    """In a step: of the layers that they call, and their part of their own module's."""
    sampled = [line for line in loop.inside.lines.values() if line.phase == phases.FORWARD]
    own = [line for line in sampled if line.doing not in (e.AROUND, e.CALLS_LAYER)]
    total_us = 0.0
    for module in module_costs(case.rank, loop):
        its = [line for line in own if line.owner == module.about.definition]
        if module.about.caller in lines:
            total_us += module.backward_us or 0
        elif all_ms := sum(line.ms for line in its):
            part = sum(line.ms for line in its if line.site in lines) / all_ms
            total_us += module.own_backward_us * part
    return total_us


@rule("precision", LOOP_SHARE, precedes=("slow-code",))
def precision(case: RuleContext) -> Iterator[Finding]:
    """Modules compute in a type that this hardware is slow at. float64 usually comes by accident,
    from NumPy, and takes twice as long as float32 on a CPU and far longer on most GPUs. float16 and
    bfloat16 are emulated on a CPU without instructions for them, as is bfloat16 on NVIDIA GPUs
    before Ampere.

    The threshold is for the time in those modules, and half of that is counted as lost. Plain
    float32 is never reported.
    """
    for loop in case.costed_loops:
        by_type: dict[str, list[ModuleCost]] = {}
        for module in module_costs(case.rank, loop):
            if module.about.slow_dtype:
                by_type.setdefault(module.about.slow_dtype, []).append(module)
        for dtype, modules in by_type.items():
            spent_us = sum(module.own_us for module in modules) * (loop.steps - 1)
            if not case.matters(spent_us, metrics.steady_us(loop), case.limits["precision"]):
                continue
            worst, wide = max(modules, key=lambda module: module.own_us), dtype == "float64"
            yield case.finding(
                f"Computing in {dtype} takes {case.loss(spent_us, loop)}.",
                "Unless you need the digits, use float32: call .float() on what comes from NumPy."
                if wide
                else f"Use float32{' or float16' if case.on_device else ''} on this hardware.",
                site=_users_line(case, loop, worst),
                subject=f"{case.subject(loop)} {dtype}",
                lost_us=spent_us * _SAVED,
                cause=f"{_named(worst, modules)} in {dtype}, which "
                + ("takes at least twice as long as float32." if wide else "is emulated here."),
                catch="The results change, and some solvers do need float64."
                if wide
                else "The results change. float32 needs more memory, and float16 loss scaling.",
                evidence={"dtype": dtype, "module": worst.key, "modules": len(modules)},
            )


@rule("wasted-work", LOOP_SHARE, precedes=("launch-bound",))
def wasted_work(case: RuleContext) -> Iterator[Finding]:
    """A setting makes backward or the optimizer do work that changes nothing. Four are known.

    Gradients are computed for weights that no optimizer has and that do not change, as in a teacher
    or a backbone that was never frozen. Half of those modules' backward time is counted.

    A large embedding gets a dense gradient, though a step looks up under a twentieth of its rows.
    Its backward time and its part of the optimizer's are counted. A tied table is not reported.

    An optimizer updates many tensors one at a time. Half of its time is counted.

    One tensor is cut into many slices, as by `x[i]` in a loop or by a recurrent layer that gets a
    `PackedSequence` on the CPU. Backward makes a gradient of the whole tensor for each, and the
    time for that is counted.
    """
    for loop in case.costed_loops:
        modules = [m for m in module_costs(case.rank, loop) if m.wasteful_looks >= SURE_LOOKS]
        unused, dense = ([m for m in modules if m.about.waste == k] for k in (e.UNUSED, e.DENSE))
        yield from _unused_gradients(case, loop, unused)
        yield from _dense_gradients(case, loop, dense)
        yield from _unbatched_updates(case, loop)
        yield from _sliced_gradients(case, loop)


def _wastes(case: RuleContext, loop: LoopState, lost_us: float) -> bool:
    return case.matters(lost_us, metrics.steady_us(loop), case.limits["wasted-work"])


def _unused_gradients(
    case: RuleContext, loop: LoopState, modules: list[ModuleCost]
) -> Iterator[Finding]:
    spent_us = sum(module.own_backward_us for module in modules) * (loop.steps - 1)
    if _wastes(case, loop, lost_us := spent_us * _SAVED):
        worst = max(modules, key=lambda module: module.own_backward_us)
        weights = sum(module.about.weights for module in modules)
        yield case.finding(
            f"Gradients that no optimizer uses take about {case.loss(lost_us)}.",
            "If these weights are meant to stay fixed, call .requires_grad_(False) on their "
            "modules. If they should learn, give them to the optimizer.",
            site=_users_line(case, loop, worst),
            subject=f"{case.subject(loop)} unused",
            lost_us=lost_us,
            gain=predict.gain_from_shorter_steps(case.rank, loop, phases.BACKWARD, lost_us),
            condition="with those weights frozen",
            cause=f"{_named(worst, modules, 'has', 'have')} {weights:,} weights that get a "
            "gradient in each step, and are in no optimizer.",
            catch="Not if you read these gradients yourself, or clip a norm that includes them.",
            evidence={"module": worst.key, "modules": len(modules), "weights": weights},
        )


def _dense_gradients(
    case: RuleContext, loop: LoopState, tables: list[ModuleCost]
) -> Iterator[Finding]:
    weights = sum(table.about.weights for table in tables)
    lost_us = sum(table.own_backward_us for table in tables) * (loop.steps - 1)
    lost_us += metrics.steady_us(loop, phases.OPTIMIZER) * weights / max(loop.inside.optimized, 1)
    if tables and _wastes(case, loop, lost_us):
        worst = max(tables, key=lambda table: table.about.weights)
        yield case.finding(
            f"A large embedding's dense gradient takes about {case.loss(lost_us)}.",
            "Make it with sparse=True, and train it with SGD, Adagrad or SparseAdam.",
            site=_users_line(case, loop, worst),
            subject=f"{case.subject(loop)} dense",
            lost_us=lost_us,
            cause=f"{_named(worst, tables, 'has', 'have')} {weights:,} weights. A step uses few "
            "of the rows, but backward and the optimizer go through them all.",
            catch="Adam and weight decay refuse sparse gradients. SparseAdam leaves unused rows "
            "alone, so the weights will differ.",
            evidence={"module": worst.key, "modules": len(tables), "weights": weights},
        )


def _unbatched_updates(case: RuleContext, loop: LoopState) -> Iterator[Finding]:
    seen, host_us = loop.inside.unbatched, metrics.steady(loop, phases.OPTIMIZER).host_us
    if not seen or host_us < OWN_LAUNCH_US * seen.tensors * loop.optimizer_steps:
        return
    if _wastes(case, loop, spent_us := exposed_us(case, loop, host_us)):
        why, advice = _BATCHING[seen.why]
        yield case.finding(
            f"The optimizer updates one tensor at a time, which takes {case.loss(spent_us, loop)}.",
            advice,
            site=loop.site,
            subject=f"{case.subject(loop)} optimizer",
            lost_us=spent_us * _SAVED,
            cause=f"{seen.optimizer} goes through {seen.tensors:,} tensors in Python. {why}",
            catch="A batched update needs more memory for a moment, and may round differently.",
            evidence={"optimizer": seen.optimizer, "tensors": seen.tensors},
        )


def _sliced_gradients(case: RuleContext, loop: LoopState) -> Iterator[Finding]:
    found = loop.inside.slices.values()
    share = sum(slices.backward_us for slices in found) / max(loop.inside.backward_us, 1)
    if not _wastes(case, loop, lost_us := min(share, 1) * metrics.steady_us(loop, phases.BACKWARD)):
        return
    worst = max(found, key=lambda slices: slices.backward_us)
    module = next((m for m in module_costs(case.rank, loop) if m.key == worst.module), None)
    who = _named(module, [module], "takes") if module else "Code outside the modules takes"
    what = "one tensor"
    advice = "Work on the whole tensor, or take all slices in one call, with unbind() or split()."
    catch = "Those slices cannot be changed in place, and sums may round differently."
    if module and module.about.type in _RECURRENT:
        what = "its PackedSequence"
        advice = "On this device, give it the padded batch, and pick its outputs by length."
        catch = (
            "Its final state then includes the padding, and so does every output of a "
            "bidirectional layer. If you use those, batch sequences of one length."
        )
    yield case.finding(
        f"Gradients for many slices of one tensor take about {case.loss(lost_us)}.",
        advice,
        site=_slicing_line(case, loop, module),
        subject=f"{case.subject(loop)} slices",
        lost_us=lost_us,
        cause=f"{who} {worst.count:,} slices of {what} in a step. For each, backward fills and "
        "adds a gradient as large as the whole.",
        catch=catch,
        evidence={"module": worst.module or None, "slices": worst.count},
    )


def _slicing_line(case: RuleContext, loop: LoopState, module: ModuleCost | None) -> int:
    """Autograd does not know lines, so it is the slowest there that indexes something."""
    if module:
        sites = [*line_times_us(loop, phases.FORWARD, owner=module.about.definition or -1)]
    else:
        own = [site for site, line in loop.lines.items() if line.phase == phases.OTHER]
        sites = sorted(own, key=lambda site: -loop.lines[site].host_us)
    slicing = (site for site in case.users_sites(sites) if _SLICING.search(case.code(site)))
    return next(slicing, _users_line(case, loop, module) if module else loop.site)


def _named(
    worst: ModuleCost, modules: list[ModuleCost], one: str = "computes", more: str = "compute"
) -> str:
    name = f"{worst.key} ({worst.about.type})" if worst.about.name else worst.key
    others = units.counted(len(modules) - 1, "other module")
    return f"{name} and {others} {more}" if len(modules) > 1 else f"{name} {one}"


def _users_line(case: RuleContext, loop: LoopState, module: ModuleCost) -> int:
    """Its slowest line if that is the user's, else the nearest of theirs that calls it."""
    sites = [*line_times_us(loop, phases.FORWARD, owner=module.about.definition or -1)][:1]
    by_key = {each.key: each for each in module_costs(case.rank, loop)}
    outer: ModuleCost | None = module
    while outer:
        sites.append(outer.about.caller)
        outer = by_key.get(outer.parent or "")
    return next(iter(case.users_sites(sites)), loop.site)
