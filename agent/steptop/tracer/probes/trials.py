"""Counts the trials of a sweep that runs in one process, so that each gets loops of its own.

A trial begins when the very calls that made the first optimizer make one for other parameters. An
optimizer that is made anew for the same model, or a second one made elsewhere, begins none.
"""

from __future__ import annotations

import sys
from typing import Any

from torch.optim import Optimizer

from steptop.tracer.core import guarded, tracer
from steptop.tracer.probes.dynamo import is_compiling
from steptop.tracer.probes.patches import Function, Patches, hide_own_frame
from steptop.tracer.sites import outward

MAX_TRIALS = 32


class Trials:
    def __init__(self) -> None:
        self.number = 0
        self._calls: list[tuple[str, int]] | None = None
        self._model = 0

    @guarded
    def saw(self, optimizer: Any) -> None:
        places = ((frame.f_code.co_filename, frame.f_lineno) for frame in outward(sys._getframe()))
        calls = [(path, line) for path, line in places if tracer.sites.is_users(path)]
        if self._calls not in (None, calls):
            return
        # No weak references: torch refuses to swap a tensor that has one.
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        model = hash(tuple((id(each), each._cdata) for each in parameters))
        if model != self._model:
            if self.number == MAX_TRIALS:
                tracer.tell(f"After {MAX_TRIALS} new models, further ones share the last's loops.")
            self.number = min(self.number + 1, MAX_TRIALS)
        self._calls, self._model = calls, model


_trials = Trials()


def present() -> int:
    """The first trial takes in what comes before its optimizer."""
    return max(_trials.number, 1)


def install(patches: Patches) -> None:
    global _trials
    _trials = Trials()
    patches.wrap(Optimizer, "__init__", _noted)


def _noted(original: Function) -> Function:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(self, *args, **kwargs)
        except BaseException as error:
            hide_own_frame(error)
            raise
        if not is_compiling() and tracer.on:
            tracer.forget_words()  # its model may lie where a freed module did
            _trials.saw(self)

    return wrapper
