"""CUDA graphs. A replay hides its calls, as a compiled function does, and capture bars events."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from steptop.protocol import marks
from steptop.protocol.messages import CallNote
from steptop.system.weak import WeakTable
from steptop.tracer.core import CALLS_MODEL, guarded, tracer
from steptop.tracer.probes.dynamo import is_compiling
from steptop.tracer.probes.patches import Function, Patches, hide_own_frame

_END = marks.word(marks.END, marks.COMPILED)
_END_UPDATE = marks.word(marks.END, marks.OPTIMIZER)

_hooks = WeakTable[Any]()  # of the graphs being captured
_updates = WeakTable[list[int]]()  # a graph's optimizers' words


def install(patches: Patches) -> None:
    graph = torch.cuda.CUDAGraph
    patches.wrap(graph, "capture_begin", _beginning)
    patches.wrap(graph, "capture_end", _ending)
    patches.wrap(graph, "replay", _timed)


def have_been_made() -> bool:
    return bool(_updates)


def _beginning(original: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if tracer.on:
            _begin_capture(self)
        try:
            return original(self, *args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            _end_capture(self)
            raise

    return wrapper


def _ending(original: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            _end_capture(self)

    return wrapper


@guarded
def _begin_capture(graph: Any) -> None:
    """An optimizer that steps during capture steps in each replay."""
    words = _updates[graph] = []

    def note(optimizer: object, *_: object) -> None:
        words.append(marks.word(marks.OPTIMIZER, (id(optimizer) >> 4 & 0xFFFFFFFF) << 1))

    if graph not in _hooks:
        _hooks[graph] = register_optimizer_step_post_hook(note)
    tracer.devices.begin_capture(graph)


@guarded
def _end_capture(graph: Any) -> None:
    if hook := _hooks.pop(graph):
        hook.remove()
        tracer.devices.captures.pop(graph)


def _timed(original: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or tracer.in_phase or not tracer.on:
            return original(self, *args, **kwargs)
        timed = _begin_replay(self, sys._getframe(1).f_globals.get("__name__"))
        try:
            return original(self, *args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            if timed:
                tracer.mark(_END)
                for word in _updates.get(self) or ():
                    tracer.mark(word)
                    tracer.mark(_END_UPDATE)

    return wrapper


@guarded
def _begin_replay(graph: object, caller: object) -> bool:
    if str(caller).startswith("torch._inductor."):  # within a compiled function, which is timed
        return False
    if not tracer.is_training_thread(CALLS_MODEL):
        return False
    word = marks.word(marks.COMPILED, id(graph) >> 4 & 0xFFFFFFFF)
    if word not in tracer.words:
        tracer.words[word] = word
        tracer.notes.append(CallNote(word, tracer.sites.models_caller()))
        tracer.devices.saw([torch.device("cuda", torch.cuda.current_device())])
    tracer.mark(word)
    return True
