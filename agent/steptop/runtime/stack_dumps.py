"""Lets the collector get a process's stack by a signal, even while the GIL is held."""

from __future__ import annotations

import faulthandler
import os
import signal
from contextlib import suppress
from pathlib import Path

from steptop.wire.counters import STACK_SIGNAL, stack_path


class StackDumps:
    def __init__(self, folder: Path) -> None:
        self._descriptor: int | None = None
        if signal.getsignal(STACK_SIGNAL) == signal.SIG_DFL:
            with suppress(OSError, RuntimeError):
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                descriptor = os.open(stack_path(folder, os.getpid()), flags, 0o600)
                faulthandler.register(STACK_SIGNAL, descriptor, all_threads=False)
                self._descriptor = descriptor

    @property
    def ready(self) -> bool:
        """False too once the script has claimed the signal."""
        return self._descriptor is not None and signal.getsignal(STACK_SIGNAL) == signal.SIG_DFL

    def close(self) -> None:
        if self.ready and self._descriptor is not None:
            faulthandler.unregister(STACK_SIGNAL)
            os.close(self._descriptor)
        self._descriptor = None
