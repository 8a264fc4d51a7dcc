"""Optimizer steps and their rates, by torch's global hooks. A step that raises has no end mark."""

from __future__ import annotations

import math
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from steptop.protocol import marks, values
from steptop.tracer.core import CALLS_MODEL, guarded, tolerating, tracer
from steptop.tracer.memory import parts
from steptop.tracer.probes.dynamo import is_compiling
from steptop.tracer.probes.loss import step_values
from steptop.tracer.probes.patches import Patches

_END = marks.word(marks.END, marks.OPTIMIZER)
_words, _stamp = tracer.words, tracer.marks.extend


def install(patches: Patches) -> None:
    patches.on_removal(register_optimizer_step_pre_hook(_before).remove)
    patches.on_removal(register_optimizer_step_post_hook(_after).remove)


def _before(optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if is_compiling():
        return
    if not tracer.training_thread and _closure(args, kwargs) is not None:
        _claim()  # the first model call comes in its closure
    if get_ident() == tracer.training_thread and not tracer.in_phase:
        if len(args) == 1 and not kwargs and (word := _words.get(id(optimizer))):
            return _stamp((perf_counter_ns(), word)) if tracer.plain_thread else tracer.mark(word)
        parts.remember(parts.optimizers, optimizer)
        closure = _closure(args, kwargs)
        which = id(optimizer) >> 4 & 0xFFFFFFFF
        word = _words[id(optimizer)] = marks.word(marks.OPTIMIZER, which << 1)
        tracer.mark(word | callable(closure) << marks.BITS)
        if closure is not None:
            step_values.add((perf_counter_ns(), id(optimizer) | values.CLOSURE, 0.0))


def _after(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not is_compiling() and not tracer.in_phase and get_ident() == tracer.training_thread:
        if tracer.plain_thread:
            _stamp((now_ns := perf_counter_ns(), _END))
        else:
            tracer.mark(_END)
            now_ns = perf_counter_ns()
        try:
            rate = optimizer.param_groups[0]["lr"]
        except (AttributeError, LookupError, TypeError):
            rate = None
        step_values.updates += 1
        kind = id(optimizer)  # with values.UPDATE, which is zero
        step_values.add((now_ns, kind, rate if type(rate) is float else _as_number(rate)))


# Dynamo traces this in its place. Asking ``is_compiling`` there would leave an empty graph.
vars(_after)["_torchdynamo_inline"] = lambda optimizer, args, kwargs: None


def _closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return args[1] if len(args) > 1 else kwargs.get("closure")


@guarded
def _claim() -> None:
    tracer.claim(CALLS_MODEL)


def _as_number(rate: Any) -> float:
    if isinstance(rate, int | float) or (type(rate) is Tensor and rate.is_cpu):
        with tolerating(RuntimeError, ValueError):
            return float(rate.detach() if isinstance(rate, Tensor) else rate)
    return math.nan
