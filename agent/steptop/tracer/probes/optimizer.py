"""Optimizer steps, by torch's global hooks. A step that raises has no end mark."""

from __future__ import annotations

from threading import get_ident
from time import perf_counter_ns
from typing import Any

from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from steptop.protocol import marks
from steptop.tracer.core import tracer
from steptop.tracer.memory import parts
from steptop.tracer.probes import loss
from steptop.tracer.probes.dynamo import is_compiling
from steptop.tracer.probes.patches import Patches

_END = marks.word(marks.END, marks.OPTIMIZER)
_words, _stamp = tracer.words, tracer.marks.extend


def install(patches: Patches) -> None:
    patches.on_removal(register_optimizer_step_pre_hook(_before).remove)
    patches.on_removal(register_optimizer_step_post_hook(_after).remove)


def _before(optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_compiling():
        return
    if get_ident() == tracer.training_thread and not tracer.in_phase:
        if len(args) == 1 and not kwargs and (word := _words.get(id(optimizer))):
            return _stamp((perf_counter_ns(), word)) if tracer.plain_thread else tracer.mark(word)
        if id(optimizer) not in parts.optimizers:
            parts.remember(parts.optimizers, optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        which = id(optimizer) >> 4 & 0xFFFFFFFF
        word = _words[id(optimizer)] = marks.word(marks.OPTIMIZER, which << 1)
        tracer.mark(word | callable(closure) << marks.BITS)
        if closure is not None:
            loss.evaluates(optimizer)
    elif tracer.on and not tracer.training_thread:
        loss.evaluates(optimizer)  # the first model call may come in its closure


def _after(optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_compiling() and not tracer.in_phase and get_ident() == tracer.training_thread:
        if tracer.plain_thread:
            _stamp((now_ns := perf_counter_ns(), _END))
        else:
            tracer.mark(_END)
            now_ns = perf_counter_ns()
        loss.updated(optimizer, now_ns)
