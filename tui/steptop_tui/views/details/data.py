"""Where a batch's time goes, part by part and line by line, and what a batch holds."""

from __future__ import annotations

from steptop import units
from steptop.model import metrics
from steptop.model.data_parts import DataPart, data_parts, start_parts, time_us
from steptop.model.state import LoopState
from steptop.protocol import data_kinds, phases
from steptop_tui.figures.scope import Scope
from steptop_tui.views.detail import Field, Item, Path, Sheet, detail
from steptop_tui.views.numbers import place

_PARTS, _START = "Parts", "First batch"
_SHARE, _TIME = Field("share", units.share, bar=True), Field("time", units.duration_us)
_WAITING, _THREADS = Field("waiting", units.share), Field("threads", units.share)
_PART_FIELDS = (Field("part"), _SHARE, _TIME, _WAITING, Field("line"), _THREADS)
_TERMS = (
    ("parts", "What it takes to make one batch, in the workers and in the training process. They "
     "are estimated from stack samples, over the whole run. Workers share out their time, so it "
     "can be more than the loop waits."),
    ("waiting", "The share of a part in which it was blocked: on a disk, a network or a lock. "
     "Only Linux tells."),
    ("threads", "The share in which it stood still while other threads ran, as for the GIL."),
    ("hand-over", "Pickling a batch in its worker, and unpacking it in the training process."),
    ("padding", "The share of positions that hold no token, in the batches that were looked at."),
)  # fmt: skip


@detail(_PARTS, under=[phases.DATA], terms=_TERMS, order=-3)
def parts(scope: Scope, path: Path) -> Sheet | None:
    if scope.loop is None:
        return None
    items, notes = [], []
    for loop in (loaders := _loaders(scope)):
        found = data_parts(loop)
        items += [_part(scope, loop, part, several=len(loaders) > 1) for part in found]
        if found:
            where = "its workers included" if loop.workers else "without workers"
            notes.append(
                f"A batch of {loop.dataset} takes ~{units.duration_us(time_us(found))}, {where}."
            )
    note = " ".join(notes) or "Too few samples have fallen in the making of batches so far."
    return Sheet(_PART_FIELDS, items, note)


@detail(_START, under=[phases.DATA], terms=_TERMS, order=-1)
def first_batch(scope: Scope, path: Path) -> Sheet | None:
    if scope.loop is None or not (found := start_parts(scope.loop)):
        return None
    items = [_part(scope, scope.loop, part, prefix=_START) for part in found]
    note = f"The first batch of an epoch takes ~{units.duration_us(time_us(found))}."
    return Sheet(_PART_FIELDS, items, note)


@detail("Lines of this part", under=[_PARTS, _START], terms=_TERMS)
def lines(scope: Scope, path: Path) -> Sheet | None:
    loaders = _loaders(scope)
    known = {
        _key(scope, loop, part, prefix, len(loaders) > 1 and not prefix): part
        for loop in loaders
        for prefix, read in (("", data_parts), (_START, start_parts))
        for part in read(loop)
    }
    if (part := known.get(path[-1])) is None:
        return None
    items = [
        Item(
            line.key,
            (line.share, line.time_us, _place(scope, line), _code(scope, line) or line.name,
             line.blocked, line.contending),
            phases.DATA,
            _source(scope, line),
        )
        for line in part.lines
    ]  # fmt: skip
    fields = (_SHARE, _TIME, Field("line"), Field("code"), _WAITING, _THREADS)
    return Sheet(fields, items, "Shares are of the whole batch.")


@detail("Batch", under=[phases.DATA], terms=_TERMS, order=-2)
def batch(scope: Scope, path: Path) -> Sheet | None:
    if scope.loop is None or (seen := scope.loop.data.contents) is None:
        return None
    items = [
        Item(each.name, (each.name or "batch", str(each.shape), each.dtype, each.device))
        for each in seen.tensors
    ]
    note = f"A recent batch has {units.counted(seen.count, 'tensor')}."
    note += f" The first {len(items)} are listed." if seen.count > len(items) else ""
    if rate := metrics.tokens_per_s(scope.rank, scope.loop):
        padding = metrics.padding(scope.loop)
        note += f" ~{units.number(rate)} tokens/s"
        note += f", without the {units.share(padding)} that is padding." if padding else "."
    return Sheet([Field(name) for name in ("tensor", "shape", "dtype", "device")], items, note)


def _loaders(scope: Scope) -> list[LoopState]:
    return [scope.loop, *metrics.feeders_of(scope.rank, scope.loop)] if scope.loop else []


def _key(scope: Scope, loop: LoopState, part: DataPart, prefix: str, several: bool) -> str:
    """It heads the page of the part's lines."""
    name = _place(scope, part) if part.kind == data_kinds.LINE else None
    words = (prefix.lower(), f"{loop.dataset} {loop.id}" * several, name or part.name)
    return ": ".join(filter(None, words))


def _part(
    scope: Scope, loop: LoopState, part: DataPart, prefix: str = "", several: bool = False
) -> Item:
    name = (part.kind == data_kinds.LINE and _code(scope, part)) or part.name
    name = f"{loop.dataset}: {name}" if several else name
    values = (name, part.share, part.time_us, part.blocked, _place(scope, part), part.contending)
    return Item(_key(scope, loop, part, prefix, several), values, phases.DATA, _source(scope, part))


def _place(scope: Scope, part: DataPart) -> str | None:
    return place(scope.host.where(part.site or part.inner), 18) or None


def _code(scope: Scope, part: DataPart) -> str:
    site = scope.host.sites.get(part.site or part.inner)
    return site.text.strip() if site else ""


def _source(scope: Scope, part: DataPart) -> str:
    """The user's line, and the library's below it."""
    sites = filter(None, map(scope.host.sites.get, (part.site, part.inner)))
    return "  >  ".join(
        f"{units.short_place(site.path)}:{site.line}  {site.text.strip()}" for site in sites
    )
