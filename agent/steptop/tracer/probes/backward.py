"""``backward`` and ``autograd.grad``, and whether they run in anomaly mode."""

from __future__ import annotations

from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch

from steptop.protocol import marks
from steptop.protocol.entries import Condition
from steptop.protocol.messages import CallNote
from steptop.tracer.core import LEARNS, guarded, tracer
from steptop.tracer.modules.observer import observers
from steptop.tracer.probes import exchange
from steptop.tracer.probes.counters import script_counters
from steptop.tracer.probes.dynamo import is_compiling
from steptop.tracer.probes.loss import step_values
from steptop.tracer.probes.patches import Function, Patches, hide_own_frame

_BACKWARD = marks.BACKWARD
_GRAD = marks.word(marks.BACKWARD, 1)
_END = marks.word(marks.END, marks.BACKWARD)

_words, _stamp = tracer.words, tracer.marks.extend
_anomaly_sites = [0]  # where the mode was last set


def install(patches: Patches) -> None:
    # Both public functions end here. They stay as they are: TorchScript knows them by identity.
    patches.wrap(torch.autograd.graph, "_engine_run_backward", _timed)
    timed = torch.autograd.graph._engine_run_backward
    patches.replace(torch.autograd, "_engine_run_backward", timed)


def install_anomaly(patches: Patches) -> None:
    _anomaly_sites[0] = 0
    patches.wrap(torch.autograd.set_detect_anomaly, "__init__", _located)
    patches.wrap(torch.autograd.detect_anomaly, "__enter__", _located)


def _timed(original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        timed, unhook = False, None
        try:
            if not tracer.in_phase and (
                (get_ident() == tracer.training_thread and _BACKWARD in _words)
                or (tracer.on and _register(args))
            ):
                timed = tracer.in_phase = True
                if "accumulate_grad" in kwargs and kwargs["accumulate_grad"] and args:
                    if tracer.plain_thread:
                        _stamp((now_ns := perf_counter_ns(), _BACKWARD))
                    else:
                        tracer.mark(_BACKWARD)
                        now_ns = perf_counter_ns()
                    if now_ns >= script_counters.due_ns:
                        script_counters.look(now_ns)
                    if type(roots := args[0]) is tuple:
                        for root in roots:
                            step_values.backward(root, now_ns)
                    if exchange.wrappers:
                        unhook = exchange.mark_in(roots)
                else:
                    tracer.mark(_GRAD)
            if observers and (observer := observers[0]).enter_backward(args, kwargs, timed):
                try:
                    return original(*args, **kwargs)
                finally:
                    observer.leave_backward()
            return original(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            if timed:
                tracer.in_phase = False
                if tracer.plain_thread:
                    _stamp((perf_counter_ns(), _END))
                else:
                    tracer.mark(_END)
                if unhook:
                    unhook()

    return wrapper


@guarded
def _register(args: tuple[Any, ...]) -> bool:
    if not tracer.is_training_thread(LEARNS):
        return False
    tracer.priority = LEARNS
    tracer.words[marks.BACKWARD] = marks.BACKWARD
    site = tracer.sites.models_caller()
    tracer.notes.append(CallNote(marks.BACKWARD, site))
    if torch.is_anomaly_enabled():
        tracer.notes.append(Condition(0, "anomaly-mode", _anomaly_sites[0] or site))
    roots = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
    tracer.devices.saw(root.device for root in roots if isinstance(root, torch.Tensor))
    return True


def _located(original: Function) -> Function:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_compiling() and tracer.on:
            _locate()
        return result

    return wrapper


@guarded
def _locate() -> None:
    if torch.is_anomaly_enabled():
        _anomaly_sites[0] = tracer.sites.caller()
