"""The inside of the model: the tree of its modules, and the lines of each."""

from __future__ import annotations

from collections.abc import Iterator

from steptop import units
from steptop.model import metrics
from steptop.model.modules import AT_THE_LINE, ModuleCost, line_times_us, module_costs
from steptop.model.state import HostState, LoopState
from steptop.protocol import phases
from steptop.protocol.entries import AROUND, DENSE, UNUSED
from steptop_tui.figures.scope import Scope
from steptop_tui.views.detail import Field, Item, Path, Sheet, detail
from steptop_tui.views.numbers import about_us, place

OPEN, SLIGHT = 0.5, 0.01  # of the phase
_Times = tuple[float | None, float | None]  # forward and backward
_TREE = "Modules"
_BARS = (phases.FORWARD, phases.BACKWARD)
_TERMS = (
    ("modules", "Their time in the mean step, children included, on the device's clock. It is an "
     "estimate: a few steps, timed now and then, divide the phase. Enter leads to a module's "
     "children, and Tab to its lines."),
    ("(its own code)", "What a module does itself, outside its children."),
    ("(outside modules)", "Backward of operations that no module made, such as a loss function."),
)  # fmt: skip
_LINE_TERMS = (
    ("lines in the model", "Found by sampling the stack 10 to 50 times a second, so they are host "
     "time. A module's lines are those of its class, summed over all modules of that class."),
)  # fmt: skip
_WASTE = {
    UNUSED: "Its weights get gradients, and are in no optimizer.",
    DENSE: "Its gradient is dense, though a step uses few of its rows.",
}

_MODULE_FIELDS = (
    Field("module"), Field("share", units.share, bar=True), Field("forward", about_us),
    Field("backward", about_us), Field("type"), Field("calls", units.number),
)  # fmt: skip
_LINE_FIELDS = (
    Field("host", about_us), Field("share", units.share, bar=True), Field("line"), Field("code"),
    Field("runs", units.number),
)  # fmt: skip


@detail(_TREE, under=[*_BARS, _TREE], terms=_TERMS)
def tree(scope: Scope, path: Path) -> Sheet | None:
    loop = scope.loop
    if loop is None or not (modules := module_costs(scope.rank, loop)):
        return None
    phase, parent = path[0], next((m for m in modules if (m.key,) == path[1:][-1:]), None)
    phase_us = max(metrics.step_costs_us(loop).get(phase, 0), 1)
    below: dict[str | None, list[ModuleCost]] = {}
    for module in modules:
        below.setdefault(module.parent, []).append(module)
    if parent and parent.key not in below:
        return None

    def share(times: _Times) -> float | None:
        time_us = times[phase == phases.BACKWARD]
        return None if time_us is None else time_us / phase_us

    def rest(key: str, name: str, times: _Times) -> Item:
        return Item(key, (name, share(times), *times, "", None), phase, leaf=True)

    def level(outer: ModuleCost | None, indent: str) -> Iterator[Item]:
        """Largest first. A large module is shown open."""
        children = below.get(outer.key if outer else None, [])
        for module in sorted(children, key=lambda each: -(share(_times(each)) or 0)):
            about, times = module.about, _times(module)
            name = indent + (about.name.rpartition(".")[2] or about.model)
            calls = round(module.calls) if module.calls >= 1 else module.calls or None
            values = name, share(times), *times, about.type, calls
            yield Item(module.key, values, phase, _about(scope.host, module))
            if module.key in below and (share(times) or 0) > OPEN:
                yield from level(module, f"{indent} ")
        if outer:
            backward_us = None if outer.backward_us is None else outer.own_backward_us
            if (share(own := (outer.own_forward_us, backward_us)) or 0) >= SLIGHT:
                yield rest(f"{outer.key}.", f"{indent}(its own code)", own)

    items = list(level(parent, ""))
    outside = None, phase_us - sum(module.own_backward_us for module in modules)
    if not parent and loop.inside.backward_us and (share(outside) or 0) >= SLIGHT:
        items.append(rest("", "(outside modules)", outside))
    note = f"Share of {phase}, from {units.counted(loop.inside.looks, 'timed step')}."
    if loop.inside.synchronized:
        note += " The device was waited for at each module."
    return Sheet(_MODULE_FIELDS, items, note)


def _times(module: ModuleCost) -> _Times:
    return module.forward_us, module.backward_us


def _about(host: HostState, module: ModuleCost) -> str:
    about, caller = module.about, host.sites.get(module.about.caller)
    parts = [f"{module.title}.", _WASTE.get(about.waste, "")]
    parts.append("Compiled or scripted, so its inside is not timed." if about.compiled else "")
    parts.append(f"It computes in {about.slow_dtype}." if about.slow_dtype else "")
    if caller and caller.users:
        parts.append(f"Called at {units.short_place(host.where(caller.id))}  {caller.text}")
    return " ".join(filter(None, parts))


@detail("Its source", under=[_TREE], terms=_LINE_TERMS, order=1)
def of_module(scope: Scope, path: Path) -> Sheet | None:
    loop = scope.loop
    if loop is None or not (totals := loop.inside.modules.get(path[-1])):
        return None
    about, phase = totals.latest, path[0]
    doing, owner = (*AT_THE_LINE, AROUND), about.definition or -1
    times_us = line_times_us(loop, phase, doing, owner)
    if not times_us and phase == phases.BACKWARD:  # which runs no lines, unless it recomputes
        times_us = line_times_us(loop, phase := phases.FORWARD, doing, owner)
    note = f"Each step's time in every {about.type}, as a share of {phase}."
    if not times_us:
        note = f"No stack sample has fallen in the code of {about.type}."
    return _lines(scope.host, loop, phase, times_us, note)


@detail("Model's lines", under=[*_BARS, phases.OPTIMIZER], terms=_LINE_TERMS, order=1)
def of_phase(scope: Scope, path: Path) -> Sheet | None:
    if scope.loop is None:
        return None
    phase = path[0]
    times_us = line_times_us(scope.loop, phase)
    note = f"In {phase}, each step: your innermost line, or else that of a library's layer."
    return _lines(
        scope.host,
        scope.loop,
        phase,
        times_us,
        note if times_us else f"No lines for {phase}: no sample has fallen in a model's own code.",
    )


def _lines(
    host: HostState, loop: LoopState, phase: str, times_us: dict[int, float], note: str
) -> Sheet:
    phase_us, steps = max(metrics.steady(loop, phase).host_us, 1), max(loop.steps - 1, 1)
    items = []
    for site, time_us in times_us.items():
        if known := host.sites.get(site):
            where, runs = host.where(site), loop.inside.runs.get(site)
            values = time_us / steps, time_us / phase_us, place(where, 24), known.text, runs
            items.append(Item(str(site), values, phase, f"{where}  {known.text}"))
    return Sheet(_LINE_FIELDS, items, note)
