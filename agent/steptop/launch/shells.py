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
        below: list[psutil.Process] = []
        with suppress(psutil.Error):
            if _is_shell(job := psutil.Process(self._pid)):
                below = list(_scripts_below(job))
        # A shell puts SIGINT off, trap and all, until the command in its foreground ends.
        at_once = [one for one in below if number == signal.SIGINT and not _is_in_background(one)]
        self._below[number] = [one for one in below if one not in at_once]
        os.kill(self._pid, number)
        _send(number, at_once)

    def ended(self, returncode: int) -> None:
        """A shell that has died of a signal has left its commands running."""
        _send(-returncode, self._below.pop(-returncode, []))


def _send(number: int, processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _is_shell(process: psutil.Process) -> bool:
    """One that is started by a script's first line has the script's name."""
    return not SHELLS.isdisjoint([process.name(), *map(os.path.basename, process.cmdline()[:1])])


def _is_in_background(process: psutil.Process) -> bool:
    """A shell starts such a command with SIGQUIT ignored. Only Linux tells."""
    with suppress(OSError), open(f"/proc/{process.pid}/status", "rb") as status:
        masks = [int(line.split()[1], 16) for line in status if line.startswith(b"SigIgn")]
        return any(mask >> signal.SIGQUIT - 1 & 1 for mask in masks)
    return False


def _scripts_below(wrapper: psutil.Process) -> Iterator[psutil.Process]:
    """Shells and the topmost Pythons. Not their workers, nor a ``tee`` that takes their output."""
    for child in wrapper.children():
        with suppress(psutil.Error):
            is_shell = _is_shell(child)
            is_python = os.path.basename(child.exe()).lower().startswith("python")
            if is_shell or is_python:
                yield child
            if is_shell or not is_python:
                yield from _scripts_below(child)
