"""Where a backward pass stops computing, and waits for DDP or FSDP to exchange its gradients.

Both wait in a callback that autograd runs when all else is done, and those run in the order in
which they were queued. So one that is queued as the pass begins marks the moment before the wait.
On a device it marks the stream, before that is made to wait: DDP's own timers do the same.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from threading import get_ident
from typing import Any, Literal

import torch

from steptop.protocol import marks
from steptop.protocol.entries import Parallelism
from steptop.system.weak import WeakTable
from steptop.tracer import identity
from steptop.tracer.core import guarded, tolerating, tracer

Kind = Literal["DDP", "FSDP"]

MOST_WRAPPERS = 16
_KINDS: dict[str, Kind] = {
    "DistributedDataParallel": "DDP",
    "FullyShardedDataParallel": "FSDP",
    "FSDPModule": "FSDP",
}

wrappers: list[tuple[Kind, weakref.ref[Any]]] = []  # empty unless there are several ranks
kinds: set[Kind] = set()  # of all there have been
backward_site = 0  # of the latest backward pass that was marked
_surveyed = WeakTable[bool]()


def forget() -> None:
    global backward_site
    backward_site = 0
    wrappers.clear()
    kinds.clear()
    _surveyed.clear()


def saw(model: torch.nn.Module) -> None:
    if model not in _surveyed and identity.communicates():
        _surveyed[model] = True
        alive = [(kind, ref) for kind, ref in wrappers if ref() is not None]
        known = {id(ref()) for _, ref in alive}
        new = [(kind, weakref.ref(one)) for kind, one in _within(model) if id(one) not in known]
        wrappers[:] = (alive + new)[-MOST_WRAPPERS:]
        kinds.update(kind for kind, _ in new)


@guarded
def mark_in(roots: object) -> Callable[[], None] | None:
    """Has the backward pass from these tensors marked. Returns what takes the hook off again."""
    global backward_site
    root = roots[0] if isinstance(roots, list | tuple) and roots else None
    compiler = sys.modules.get("torch._dynamo.compiled_autograd")
    if getattr(compiler, "compiled_autograd_enabled", False):  # it would put the hook in its graph
        return None
    if not isinstance(root, torch.Tensor) or not tracer.devices.marks_without_waiting:
        return None
    if not any(_will_exchange(kind, ref()) for kind, ref in wrappers):
        return None
    node, backward_site = root.grad_fn, tracer.sites.caller()
    return node.register_prehook(_queue_mark).remove if node else None


def describe() -> Parallelism | None:
    """Of the latest. On the training thread only, since DDP writes its figures without the GIL."""
    if not wrappers:
        return None
    kind, model = wrappers[-1][0], wrappers[-1][1]()
    if model is None or get_ident() != tracer.training_thread:
        return None
    note = Parallelism(0, kind)
    with tolerating(AttributeError, KeyError):
        if kind == "DDP":
            own = model.logger._get_ddp_logging_data()
            numbers, words = own.ints_map, own.strs_map
            note.nbytes, note.dtypes = numbers["total_parameter_size_bytes"], words["dtypes"]
            note.compresses = "comm_hook" in words
            if numbers.get("iteration"):  # it has timed one
                note.overlap_us = numbers["avg_backward_compute_comm_overlap_time"] // 1000
                if numbers["find_unused_parameters"]:
                    note.unused_bytes = numbers["unused_parameter_size"]
    return note


def _within(model: Any) -> Iterator[tuple[Kind, Any]]:
    """The outermost wrappers. Not by ``modules()``, which the script may have overridden."""
    waiting, seen = [model], set()
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            names = (base.__name__ for base in type(module).__mro__)
            if kind := next(filter(None, map(_KINDS.get, names)), None):
                yield kind, module
            else:
                waiting.extend(vars(module).get("_modules", {}).values())


def _will_exchange(kind: Kind, model: object) -> bool:
    """Each of these is false after a forward pass under ``no_sync``."""
    flag = "require_forward_param_sync" if kind == "DDP" else "_sync_gradients"
    return model is not None and vars(model).get(flag, True) is True


@guarded
def _queue_mark(_gradients: object) -> None:
    word = marks.word(marks.EXCHANGE, backward_site)
    torch.autograd.Variable._execution_engine.queue_callback(partial(_mark, word))


def _mark(word: int) -> None:
    """On a device this is autograd's thread, but the training thread is waiting for it."""
    if tracer.on:
        tracer.mark(word)
