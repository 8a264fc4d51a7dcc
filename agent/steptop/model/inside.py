"""What is known of the inside of a loop's model: its modules, its lines, and the job's threads.

Looks and samples give only shares of a phase. The phase's own time, which is exact, scales them.
"""

from __future__ import annotations

from msgspec import Struct

from steptop.protocol import entries as e

MAX_MODULES = 4000
MAX_LINES = 2000
MAX_HOLDERS = 100


class ModuleTotals(Struct, array_like=True):
    """One module, over all looks. ``latest`` has its settings."""

    latest: e.ModuleTime
    forward_us: int = 0
    backward_us: int = 0
    own_forward_us: int = 0
    own_backward_us: int = 0
    calls: int = 0
    wasteful_looks: int = 0  # in a row


class Inside(Struct):
    """Of one loop."""

    looks: int = 0
    forward_us: int = 0
    backward_us: int = 0
    direct_us: int = 0  # after the first step, in ``forward`` methods but in no call of a module
    modules: dict[str, ModuleTotals] = {}  # by ``module_key``, in the order of their first calls
    synchronized: bool = False
    optimized: int = 0
    unbatched: e.Unbatched | None = None
    lines: dict[str, e.SampledLine] = {}
    sampled_ms: dict[str, int] = {}  # by phase
    runs: dict[int, int] = {}  # by site: how often a line ran in a step
    holders: dict[int, e.GilHeld] = {}  # by site
    slices: dict[str, e.Slices] = {}  # by module: the latest count, and the time in all looks


def module_key(model: str, name: str) -> str:
    return f"{model}.{name}" if name else model


def add(inside: Inside, entry: e.InsideEntry) -> None:
    match entry:
        case e.ModuleTimes():
            _add_modules(inside, entry)
        case e.SampledLines():
            _add_lines(inside, entry)
        case e.LineRuns():
            inside.runs.update(entry.runs)
        case e.GilHeld() if entry.site in inside.holders or len(inside.holders) < MAX_HOLDERS:
            first = e.GilHeld(entry.rank, entry.loop, entry.thread, entry.site, 0)
            inside.holders.setdefault(entry.site, first).lost_us += entry.lost_us


def _add_modules(inside: Inside, look: e.ModuleTimes) -> None:
    inside.looks += 1
    inside.forward_us += look.forward_us
    inside.backward_us += look.backward_us
    inside.synchronized, inside.optimized = look.synchronized, look.optimized
    inside.unbatched = look.unbatched
    for slices in look.slices:
        if slices.module in inside.slices or len(inside.slices) < MAX_MODULES:
            so_far = inside.slices.setdefault(slices.module, e.Slices(slices.module, 0, 0))
            so_far.count = slices.count
            so_far.backward_us += slices.backward_us
    for module in look.modules:
        key = module_key(module.model, module.name)
        if key in inside.modules or len(inside.modules) < MAX_MODULES:
            totals = inside.modules.setdefault(key, ModuleTotals(module))
            totals.latest = module
            totals.forward_us += module.forward_us
            totals.backward_us += module.backward_us
            totals.own_forward_us += module.own_forward_us
            totals.own_backward_us += module.own_backward_us
            totals.calls += module.calls
            totals.wasteful_looks = totals.wasteful_looks + 1 if module.waste else 0


def _add_lines(inside: Inside, entry: e.SampledLines) -> None:
    for line in entry.lines:
        if line.doing != e.AROUND:
            inside.sampled_ms[line.phase] = inside.sampled_ms.get(line.phase, 0) + line.ms
        key = f"{line.phase} {line.site} {line.owner} {line.doing}"
        if line.site and (key in inside.lines or len(inside.lines) < MAX_LINES):
            first = e.SampledLine(line.phase, line.site, line.owner, line.doing, 0)
            inside.lines.setdefault(key, first).ms += line.ms
