"""Finds the variables that grow along with the memory. It searches only while the memory rises."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter_ns, thread_time_ns
from typing import Any, NamedTuple

import torch

from steptop.debug_log import log
from steptop.protocol.entries import Holder
from steptop.system.own_memory import own_bytes
from steptop.tracer.closer_look import Budget, closer_looks
from steptop.tracer.core import is_the_jobs, tracer
from steptop.tracer.memory import parts, variables
from steptop.tracer.memory.variables import Variable, Walk, Weight
from steptop.tracer.safe_point import SafePoint, Task

SHARE = 0.003  # of the process's time
POLL_NS = 200_000_000
FIRST_REST_NS = 400_000_000
LONGEST_REST_NS = 10_000_000_000
STEP_BYTES = 2_000_000  # a rise
FIRST_OBJECTS = 400
MOST_OBJECTS = 50_000
MOST_NODES = 1000  # of a graph
EXPLAINS = 0.25  # of the rise, for a variable to be named
IN_A_ROW = 2  # rises
MOST_NAMED = 3
NEVER_NS = 1 << 62


class Levels(NamedTuple):
    """The process's memory, in bytes."""

    host: int
    device: int = 0


@dataclass
class _Size:
    """A variable at one search."""

    items: int | None
    weight: Weight | None  # not taken of a small container that has kept its length
    first: int = 0  # tells a list that grows from one that is filled anew
    rises: int = 0
    since: tuple[int, Levels] | None = None  # when it began to grow


class HolderSearch:
    """``is_due`` is cheap, and for any thread. ``search`` is for the script's own."""

    def __init__(self, levels: Callable[[], Levels], now_ns: Callable[[], int] = perf_counter_ns):
        self.due_ns = 0
        self._levels, self._now_ns = levels, now_ns
        self._budget = Budget(SHARE, now_ns)
        self._mark: Levels | None = None
        self._rises = 0
        self._rest_ns, self._objects = FIRST_REST_NS, FIRST_OBJECTS
        self._sizes: dict[str, _Size] = {}
        self._last = (0, Levels(0))  # the latest search
        self._numbers = (0, 0)  # of autograd's next node, at the two latest

    def is_due(self) -> bool:
        if self._now_ns() < self.due_ns:
            return False
        self.due_ns, now = self._now_ns() + POLL_NS, self._levels()
        changes = [new - old for new, old in zip(now, self._mark or now, strict=True)]
        if self._mark is None or max(map(abs, changes)) >= STEP_BYTES:
            self._mark = now
            self._rises = self._rises + 1 if max(changes) >= STEP_BYTES else 0
            return self._rises >= IN_A_ROW and self._budget.allows()
        return False

    def search(self, roots: Callable[[], Iterable[Variable]]) -> int:
        """Sends what it finds, and returns the time that it took."""
        began_ns = thread_time_ns()
        try:
            with torch._C.DisableTorchFunction():
                self._search(roots())
        except Exception as error:
            if is_the_jobs(error):
                raise
            log.exception("no more searches for what holds the memory")
            self.due_ns = NEVER_NS
        self._budget.spent_ns += (cost_ns := thread_time_ns() - began_ns)
        return cost_ns

    def _search(self, roots: Iterable[Variable]) -> None:
        walk, now = Walk(self._objects), (self._now_ns(), self._levels())
        sizes, grown = {}, []
        for variable in walk.over(roots):
            if variable.name not in sizes:
                size = sizes[variable.name] = self._size(variable, now[1])
                if size.rises >= IN_A_ROW:
                    grown.append((variable, size))
        self._sizes, self._last = sizes, now
        self._numbers = self._numbers[1], torch._C._autograd._get_sequence_nr()
        for variable, size in grown[:MOST_NAMED]:
            tracer.notes.append(_holder(variable, size, *now))
        suspects = any(size.rises for size in sizes.values())
        if not suspects and walk.left <= 0:
            self._objects = min(2 * self._objects, MOST_OBJECTS)
        settled = bool(grown) or not suspects
        self.due_ns = now[0] + (self._rest_ns if settled else FIRST_REST_NS)
        self._rest_ns = min(int(self._rest_ns * 1.3), LONGEST_REST_NS)

    def _size(self, variable: Variable, levels: Levels) -> _Size:
        value, before = variable.value, self._sizes.get(variable.name)
        items = variables.length(value)
        longer = before is not None and (items or 0) > (before.items or 0)
        weighed = items is None or items > variables.SMALL or longer
        size = _Size(items, variables.weigh(value) if weighed else None)
        size.first = id(variables.first_item(value))
        if before is None or size.weight is None:
            return size
        if items is None and size.weight.graph:
            nodes = self._chain(value)
            size.items, grows = (before.items or 0) + nodes if nodes else None, bool(nodes)
        elif size.weight.graph and longer and size.first == before.first:
            grows = True
        else:
            grows = _explains(before, size, self._last[1], levels)
        if grows:
            size.rises, size.since = before.rises + 1, before.since or self._last
        return size

    def _chain(self, tensor: torch.Tensor) -> int:
        """How many nodes lead back into the graph that it had at the last search, or 0.

        Autograd numbers its nodes as it makes them, so the way goes by each node's oldest input.
        """
        (earlier, last), node, kinds = self._numbers, variables.graph_of(tensor), set()
        for count in range(MOST_NODES):
            if (number := node._sequence_nr()) < last:
                return count if number >= earlier else 0
            kinds.add(type(node))
            inputs = [each for each, _ in node.next_functions if each is not None]
            if not inputs:
                return 0
            node = min(inputs, key=lambda each: each._sequence_nr())
        return MOST_NODES if len(kinds) <= 2 else 0  # a sum or a running mean, and not a deep model


def _explains(before: _Size, now: _Size, then: Levels, levels: Levels) -> bool:
    assert now.weight is not None
    if now.items and now.items > 1 and before.items and now.items != before.items:
        new, (host, device) = (now.items - before.items) / (now.items - 1), now.weight.first
        gains = [(now.weight.host - host) * new, (now.weight.device - device) * new]
    elif before.weight:
        gains = [now.weight.host - before.weight.host, now.weight.device - before.weight.device]
    else:
        return False
    rises = (new - old for new, old in zip(levels, then, strict=True))
    return any(
        rise > 0 and gain >= EXPLAINS * rise for gain, rise in zip(gains, rises, strict=True)
    )


def _holder(variable: Variable, size: _Size, now_ns: int, levels: Levels) -> Holder:
    assert size.weight is not None and size.since is not None
    value, weight, (began_ns, began) = variable.value, size.weight, size.since
    on_device = weight.device > weight.host
    if weight.graph and weight.device:  # what it saves is on the device, and its nodes are not
        on_device = levels.device - began.device > (levels.host - began.host) * EXPLAINS
    return Holder(
        rank=0,
        at_us=now_ns // 1000,
        name=variable.name,
        kind=type(value).__name__.strip("_").removesuffix("_wrapper"),
        on_device=on_device,
        site=growing_line(variable),
        items=size.items,
        nbytes=None if weight.graph else max(weight.host, weight.device),
        graph=weight.graph,
        pinned=weight.pinned,
        capacity=variables.capacity(value),
        by_index=variable.in_dataset and variables.has_index_keys(value),
        grown=levels[on_device] - began[on_device],
        over_us=(now_ns - began_ns) // 1000,
    )


def growing_line(variable: Variable) -> int:
    """The line of its function or file that adds to a variable of that name, if only one does."""
    name = re.sub(r"\[.*?\]", "", variable.name).rpartition(".")[2]
    word = rf"(?<!\w){re.escape(name)}(?!\w)"
    adds = re.compile(
        rf"{word}(\[.*\])*(\s*\+=|\.(append|appendleft|extend|add|update|setdefault|insert)\()"
        rf"|{word}\[.*\]\s*=(?!=)|{word}\s*=(?!=).*{word}|def {word}"
    )
    lines = list(enumerate(linecache.getlines(variable.path), 1))
    if variable.code:
        own = {number for _, _, number in variable.code.co_lines()}
        lines = [(number, line) for number, line in lines if number in own]
    found = [number for number, line in lines if name in line and adds.search(line.split("#")[0])]
    return tracer.sites.at(variable.path, found[0], "") if name and len(found) == 1 else 0


def largest(roots: Iterable[Variable], on_device: bool) -> tuple[str, int] | None:
    """The variable that holds most, other than models and optimizers."""
    best = None
    with torch._C.DisableTorchFunction():
        for variable in Walk(2 * FIRST_OBJECTS).over(roots):
            weight = variables.weigh(variable.value)
            nbytes = weight.device if on_device else weight.host
            if best is None or nbytes > best[1]:
                best = variable.name, nbytes
    return best


def of_the_job() -> list[Variable]:
    """Where a library runs the loop, its model may be in no variable of the user's."""
    models = list(parts.models)
    named = [Variable(type(model).__name__, model, "") for model in models]
    return [*variables.of_this_thread(), *named]


def of_a_fetcher(fetcher: Any) -> list[Variable]:
    members = vars(fetcher)
    names = [name for name in ("dataset", "dataset_iter", "collate_fn") if name in members]
    return [Variable(name, members[name], "", in_dataset=True) for name in names]


class GrowthWatch:
    """The training process's search, which the sender's thread asks for."""

    def __init__(self) -> None:
        self._search, self._waiting = HolderSearch(_levels), False

    def poll(self, safe_point: SafePoint) -> None:
        if not self._waiting and self._search.is_due():
            self._waiting = True
            safe_point.schedule(self._look())

    def _look(self) -> Task:
        closer_looks.charge(self._search.search(of_the_job))
        self._waiting = False
        yield from ()


def worker_search() -> HolderSearch:
    return HolderSearch(lambda: Levels(own_bytes()))


def _levels() -> Levels:
    memory = tracer.devices.memory
    return Levels(own_bytes(), (memory and memory.lowest) or 0)
