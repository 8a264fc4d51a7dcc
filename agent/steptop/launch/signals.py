"""Passes the signals that ``steptop run`` receives on to its job, each once."""

from __future__ import annotations

import math
import os
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from steptop.launch.shells import JobSignals

RELAYED = (
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2,
)  # fmt: skip
SETTLE_S = 0.05  # for a sender that goes through the job's processes one by one
LATEST_S = 2.0  # by which our signal may follow the sentinel's

SENTINEL = """
import os, signal
while os.read(0, 1):
    pending = signal.sigpending()
    os.write(1, bytes([0, *(signal.sigwait([number]) for number in pending)]))
"""


def handle(numbers: Iterable[int], handler: Callable[[int], None]) -> None:
    """What ``nohup`` or a shell has set to be ignored stays so, for the job inherits that."""
    for number in numbers:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, _frame: handler(received))


def exit_like(returncode: int) -> NoReturn:
    """A shell stops its loop after Ctrl+C only if the command itself died of the signal."""
    if returncode < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the job's
        with suppress(OSError, ValueError):
            signal.signal(-returncode, signal.SIG_DFL)
        os.kill(os.getpid(), -returncode)
    sys.exit(128 - returncode if returncode < 0 else returncode)


class SignalForwarder:
    """For a job in our own process group, which Ctrl+C and ``killpg`` reach without our help.

    A handler cannot tell whether a signal was sent to the group or to us alone. So an idle
    process, the sentinel, sits in the group with these signals blocked: what is pending there
    has reached the job too.
    """

    def __init__(self) -> None:
        self._sentinel: subprocess.Popen[bytes] | None = None
        self._job: JobSignals | None = None
        # Not through the handler, which waits for the main thread: that may be about to block.
        self._received, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        handle(RELAYED, lambda _number: None)

    def serve(self, job: subprocess.Popen[bytes]) -> None:
        from steptop.launch.shells import JobSignals  # now that the job has started

        self._job = JobSignals(job.pid)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, RELAYED)
        try:
            with suppress(OSError):
                self._sentinel = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", SENTINEL],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                )
            threading.Thread(target=self._relay, args=(job, self._job), daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def close(self, returncode: int) -> None:
        if self._job:
            self._job.ended(returncode)
        if self._sentinel:
            self._sentinel.kill()
            self._sentinel.wait()

    def _relay(self, job: subprocess.Popen[bytes], signals: JobSignals) -> None:
        delivered_s: dict[int, float] = {}  # our own may come a round later
        later = b""
        while True:
            numbers = later or os.read(self._received, 256)
            time.sleep(SETTLE_S)
            delivered_s |= dict.fromkeys(self._pending_in_sentinel(), time.monotonic())
            has_more = select.select([self._received], [], [], 0)[0]
            # A repeat counts as the same signal. Another may not have reached the sentinel yet.
            later = os.read(self._received, 256).translate(None, numbers) if has_more else b""
            for number in dict.fromkeys(numbers):
                is_ours_alone = time.monotonic() - delivered_s.pop(number, -math.inf) > LATEST_S
                with suppress(OSError):
                    missed = is_ours_alone or os.getpgid(job.pid) != os.getpgrp()
                    if missed and job.returncode is None:
                        signals.send(number)

    def _pending_in_sentinel(self) -> bytes:
        if self._sentinel and self._sentinel.stdin and self._sentinel.stdout:
            with suppress(OSError):
                self._sentinel.stdin.write(b"?")
                return self._sentinel.stdout.read(256)
        return b""
