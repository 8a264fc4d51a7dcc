"""The lines of the user's code that take time: in one phase, in a step, and between steps."""

from __future__ import annotations

from collections.abc import Iterable

from steptop import units
from steptop.protocol import phases
from steptop_tui.figures.code import CodeLine, top_lines
from steptop_tui.figures.scope import Scope
from steptop_tui.views.detail import ANY_BAR, Field, Item, Path, Sheet, detail
from steptop_tui.views.numbers import about_us, place

_FIELDS = (
    Field("cost", about_us), Field("share", units.share, bar=True), Field("line"),
    Field("code"), Field("host", about_us), Field("call"), Field("phase"),
)  # fmt: skip
_TERMS = (
    ("lines", "Found by sampling the stack 10 to 50 times a second, so they are estimates. A "
     "loader's lines share the wait for data. The figures cover the whole run."),
    ("copy", "The line copies to the device. Its host time may be a wait for earlier work."),
    ("read-back", "It reads from the device, as .item() does, and so waits for it."),
    ("waiting", "It sleeps, or is blocked on a lock, a queue or a socket."),
    ("queued", "It leaves work queued on the device. On MPS, so does a non-blocking copy."),
)  # fmt: skip
# These have tables of their own.
_LOOKED_INTO = (phases.FORWARD, phases.BACKWARD, phases.OPTIMIZER, phases.COMMUNICATION)
_ON_CPU = " Time inside torch's backward and optimizer has no line."
_ON_DEVICE = (
    " The model's are under its bars. "
    "A non-blocking copy counts as other until a closer look has timed it."
)


@detail("Its lines", under=[ANY_BAR], terms=_TERMS, order=1)
def of_phase(scope: Scope, path: Path) -> Sheet | None:
    if path[:1] == (phases.DATA,):  # its lines are under its parts
        return None
    if not path or path[0] in _LOOKED_INTO or not (found := top_lines(scope)):
        return None
    lines = [line for line in found.in_step if line.phase == path[0]]
    why = "No sample has fallen in it."
    if path[0] == phases.COMPILED:
        why = "steptop does not look inside compiled code."
    return _sheet(
        scope, lines, f"In {path[0]}, each step." if lines else f"No lines for {path[0]}. {why}"
    )


@detail("Top lines", under=[ANY_BAR], terms=_TERMS, order=2)
def in_step(scope: Scope, path: Path) -> Sheet | None:
    if not (found := top_lines(scope)):
        return None
    note = f"In each step of {found.loop}."
    return _sheet(scope, found.in_step, note + (_ON_DEVICE if found.on_device else _ON_CPU))


@detail("Between steps", under=[ANY_BAR], terms=_TERMS, order=3)
def between_steps(scope: Scope, path: Path) -> Sheet | None:
    found = top_lines(scope)
    return _sheet(scope, found.between, "In all, as a share of the run.") if found else None


def _sheet(scope: Scope, lines: Iterable[CodeLine], note: str) -> Sheet:
    return Sheet(_FIELDS, [_item(line, scope.rank.on_device) for line in lines], note)


def _item(line: CodeLine, on_device: bool) -> Item:
    where = place(line.where, 24) or "too brief to sample"
    host_us = line.host_us if on_device else None  # on the CPU it would repeat the cost
    values = (line.cost_us, line.share, where, line.text, host_us, line.call, line.phase)
    about = ", ".join(filter(None, (line.phase, line.call, line.where)))
    return Item(line.where or "", values, line.phase, f"{about}  {line.text}")
