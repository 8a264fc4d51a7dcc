"""Tells whether a process that is not our child still runs."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress

import psutil


class FollowedProcess:
    """One process, told apart from its zombie and from another that is given the same pid."""

    def __init__(self, pid: int) -> None:
        self._process: psutil.Process | None = None
        with suppress(psutil.Error, ValueError, OverflowError):
            self._process = psutil.Process(pid)

    def status(self) -> str:
        """One of psutil's: ``STATUS_DEAD`` once it has gone, and "unknown" if we may not look."""
        try:
            if self._process and self._process.is_running():
                return self._process.status()
        except psutil.AccessDenied:
            return "unknown"
        except psutil.Error:
            pass
        return psutil.STATUS_DEAD

    def is_alive(self) -> bool:
        return self.status() not in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)

    def has_ended(self) -> bool:
        """Linux shows a zombie once the first thread has ended, while the others hold its files."""
        if self.is_alive():
            return False
        with suppress(psutil.Error):
            if self._process and self._process.is_running():  # a zombie, and not a later process
                return self._process.num_threads() <= 1
        return True

    def resume(self) -> None:
        """Continues it only if it is stopped: a busy process would think that it had been."""
        if self._process and self.status() == psutil.STATUS_STOPPED:
            with suppress(psutil.Error):
                self._process.resume()


def await_exit(pids: Iterable[int], timeout_s: float, poll_s: float = 0.005) -> None:
    processes, deadline = [*map(FollowedProcess, pids)], time.monotonic() + timeout_s
    while not all(map(FollowedProcess.has_ended, processes)) and time.monotonic() < deadline:
        time.sleep(poll_s)
