"""Saving: ``torch.save``, safetensors and distributed checkpoints."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch

from steptop.probes.dynamo import is_compiling
from steptop.probes.patches import Function, Patches, hide_own_frame
from steptop.runtime.recorder import guarded, recorder
from steptop.wire import marks

_END = marks.word(marks.END, marks.CHECKPOINT)
# The second of each is what the first calls, for a script that imported the first before us.
_SAVERS = {
    "safetensors.torch": ("save_file", "serialize_file"),
    "torch.distributed.checkpoint": ("save", "save_state_dict"),
}


def install(patches: Patches) -> None:
    patches.wrap(torch, "save", _timed)
    patches.wrap(torch.serialization, "save", lambda original: torch.save)  # as pickle finds it
    for module, names in _SAVERS.items():
        patches.install_after_import(module, module, partial(_install_in, module, names))


def _install_in(module: str, names: tuple[str, ...], patches: Patches) -> None:
    for name in names:
        if hasattr(sys.modules[module], name):
            patches.wrap(sys.modules[module], name, _timed)


def _timed(original: Function) -> Function:
    def timed_call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        timed = None
        try:
            timed = not recorder.busy and recorder.on and _begin()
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
def _begin() -> bool:
    # A tensor's storage is pickled through torch.save too, and that is no checkpoint.
    if sys._getframe(3).f_code.co_name == "__reduce__" or not recorder.is_training_thread():
        return False
    recorder.mark(marks.word(marks.CHECKPOINT, recorder.sites.caller()))
    recorder.busy = True
    return True
