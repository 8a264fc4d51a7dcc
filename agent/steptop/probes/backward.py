"""``backward`` and ``autograd.grad``, and whether they run in anomaly mode."""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch

from steptop.probes import dynamo
from steptop.probes.dynamo import is_compiling
from steptop.probes.patches import Function, Patches, hide_own_frame
from steptop.runtime.recorder import LEARNS, guarded, recorder
from steptop.wire import marks
from steptop.wire.entries import Observed
from steptop.wire.messages import Model

_END = marks.word(marks.END, marks.BACKWARD)

_anomaly_sites = [0]  # where the mode was last set


def install(patches: Patches) -> None:
    dynamo.require_skipping()
    patches.wrap(torch.autograd, "backward", _timed)
    patches.wrap(torch.autograd, "grad", _timed)


def install_anomaly(patches: Patches) -> None:
    _anomaly_sites[0] = 0
    patches.wrap(torch.autograd.set_detect_anomaly, "__init__", _located)
    patches.wrap(torch.autograd.detect_anomaly, "__enter__", _located)


def _timed(original: Function) -> Function:
    words = recorder.words

    def timed_call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        timed = None
        try:
            if not recorder.busy and recorder.on:
                timed = (marks.BACKWARD in words and get_ident() == recorder.owner) or _meet(args)
                if timed:
                    recorder.busy = True
                    recorder.mark(marks.BACKWARD)
            return original(*args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            if timed:
                recorder.busy = False
                recorder.mark(_END)

    return timed_call


@guarded
def _meet(args: tuple[Any, ...]) -> bool:
    if not recorder.is_training_thread(LEARNS):
        return False
    recorder.strength = LEARNS
    recorder.words[marks.BACKWARD] = marks.BACKWARD
    site = recorder.sites.caller()
    recorder.notes.append(Model(marks.BACKWARD, site))
    if torch.is_anomaly_enabled():
        recorder.notes.append(Observed(0, "anomaly-mode", _anomaly_sites[0] or site))
    roots = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
    recorder.devices.saw(root.device for root in roots if isinstance(root, torch.Tensor))
    return True


def _located(original: Function) -> Function:
    def timed_call(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if not is_compiling() and recorder.on:
            _locate()
        return result

    return timed_call


@guarded
def _locate() -> None:
    if torch.is_anomaly_enabled():
        _anomaly_sites[0] = recorder.sites.caller()
