"""Gets a signal past a shell or ``conda run``, which do not pass it on to their commands."""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator
from contextlib import suppress

import psutil

SHELLS = frozenset({"sh", "bash", "dash", "ksh", "zsh", "conda"})


class JobSignals:
    """Sends the job each signal once. A shell with a trap for one is left to deal with it."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._below: dict[int, list[psutil.Process]] = {}  # by the signal that the shell was sent

    def send(self, number: int) -> None:
        with suppress(psutil.Error):
            if (job := psutil.Process(self._pid)).name() in SHELLS:
                self._below[number] = list(_scripts_below(job))
        os.kill(self._pid, number)
        if number == signal.SIGINT:  # a shell puts it off, trap and all, until its command ends
            self._pass_on(number)

    def ended(self, returncode: int) -> None:
        """A shell that has died of a signal has left its commands running."""
        self._pass_on(-returncode)

    def _pass_on(self, number: int) -> None:
        for process in self._below.pop(number, ()):
            with suppress(psutil.Error):
                process.send_signal(number)


def _scripts_below(wrapper: psutil.Process) -> Iterator[psutil.Process]:
    """Shells and the topmost Pythons. Not their workers, nor a ``tee`` that takes their output."""
    for child in wrapper.children():
        with suppress(psutil.Error):
            is_shell = child.name() in SHELLS
            is_python = os.path.basename(child.exe()).lower().startswith("python")
            if is_shell or is_python:
                yield child
            if is_shell or not is_python:
                yield from _scripts_below(child)
