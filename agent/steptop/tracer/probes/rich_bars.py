"""Keeps Rich's progress bars, such as Lightning's, moving while the screen captures the output.

Rich draws them only on a terminal, which is where the job would have written without steptop.
"""

from __future__ import annotations

import math
import os
import sys
import time
from typing import Any

from steptop.protocol.control import OUTPUT_VARIABLE, file_identity
from steptop.system.weak import WeakTable
from steptop.tracer.core import tolerating
from steptop.tracer.probes.patches import Function, Patches, hide_own_frame

APART_S = 1.0  # Lightning redraws up to 100 times a second, which would fill the log


def install(patches: Patches) -> None:
    if OUTPUT_VARIABLE in os.environ:
        patches.install_after_import("rich.live", "Rich's progress bars", _install)


def _install(patches: Patches) -> None:
    drawn_s = WeakTable[float]()  # by the displays that we show
    output = os.environ[OUTPUT_VARIABLE]

    def starting(start: Function) -> Function:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            with tolerating(AttributeError, OSError, TypeError, ValueError):  # such as a StringIO
                console = self.console
                is_ours = file_identity(console.file.fileno()) == output
                if is_ours and console._force_terminal is not False and not self._screen:
                    drawn_s[self] = -math.inf
                    console._force_terminal = console.is_interactive = True
            try:
                return start(self, *args, **kwargs)
            except BaseException as error:
                hide_own_frame(error)
                raise

        return wrapper

    def refreshing(refresh: Function) -> Function:
        def wrapper(self: Any) -> Any:
            if (last_s := drawn_s.get(self)) is not None and self.is_started:
                if time.monotonic() < last_s + APART_S:
                    return None
                drawn_s[self] = time.monotonic()
            try:
                return refresh(self)
            except BaseException as error:
                hide_own_frame(error)
                raise

        return wrapper

    live = sys.modules["rich.live"].Live
    patches.wrap(live, "start", starting)
    patches.wrap(live, "refresh", refreshing)
