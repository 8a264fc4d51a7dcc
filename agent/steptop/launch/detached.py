"""Runs a job apart from the terminal, so that it outlives the screen.

Only a parent learns an exit code, and ``steptop run`` may leave early. So the job's parent is
the supervisor: an idle fork that reports the code to the collector, and shares with it the work
of ``collector.pump``. The job does not depend on it.
"""

from __future__ import annotations

import math
import os
import signal
import subprocess
import threading
from contextlib import suppress
from typing import NoReturn

from steptop.collector.pump import Pump
from steptop.launch import LaunchError, signals
from steptop.launch.capture import Capture
from steptop.launch.job import JobCommand, ending, watched_environment
from steptop.launch.link import CollectorLink
from steptop.launch.shells import JobSignals
from steptop.protocol.control import OUTPUT_VARIABLE, Join, Notify, file_identity
from steptop.system.processes import await_exit

LAST_COPY_S = 3.0


class DetachedJob:
    """A job under a supervisor. Make it before any thread has started, because it forks."""

    def __init__(self, job: JobCommand, link: CollectorLink) -> None:
        self.returncode: int | None = None  # stays so if the supervisor is killed
        self.ended = threading.Event()
        self.signalled = False
        assert link.capture is not None
        self.output_fd = link.capture.streams.buffer_fd
        self.log = link.capture.log
        updates, supervisors_end = os.pipe()
        self._supervisor = os.fork()
        if self._supervisor == 0:
            _supervise(job, link, link.capture, supervisors_end)
        os.close(supervisors_end)
        self._updates = os.fdopen(updates)
        first = self._updates.readline().strip()
        if not first.isdecimal():
            link.abandon()
            raise LaunchError(f"cannot run {job.argv[0]}: {first or 'it did not start'}")
        self.pid = int(first)
        self._signals = JobSignals(self.pid)
        threading.Thread(target=self._wait, daemon=True).start()

    def send_signal(self, number: int) -> None:
        self.signalled = True
        if not self.ended.is_set():
            with suppress(OSError):
                if number == signal.SIGINT:
                    os.killpg(self.pid, number)
                else:
                    self._signals.send(number)

    def interrupt(self) -> None:
        """As Ctrl+C in the job's own terminal would: to its whole process group.

        Wrappers such as ``uv run`` see a terminal on their input, and so do not pass it on again.
        """
        self.send_signal(signal.SIGINT)

    def _wait(self) -> None:
        with self._updates:
            last = self._updates.readline()
        if last:
            self.returncode = int(last)
            self._signals.ended(self.returncode)
        else:
            await_exit([self.pid], math.inf, poll_s=0.25)
        self.ended.set()
        os.waitpid(self._supervisor, 0)


def _supervise(job: JobCommand, link: CollectorLink, capture: Capture, updates: int) -> NoReturn:
    def report(line: object) -> None:
        with suppress(OSError):  # nobody listens once the user has left
            os.write(updates, f"{line}\n".encode())

    try:
        os.setsid()
        signals.handle(signals.RELAYED, lambda _number: None)
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):  # or a closing SSH login would wait for us
            os.dup2(nothing, stream)
        streams = capture.streams
        # With the job holding both ends, its terminal stays open even if all of steptop is killed.
        os.set_inheritable(streams.keyboard_fd, True)
        captured = {"PYTHONUNBUFFERED": "1", OUTPUT_VARIABLE: file_identity(streams.buffer_fd)}
        try:
            process = subprocess.Popen(
                job.argv,
                env={**watched_environment(os.environ, link.locator), **captured},
                stdin=capture.input_fd,
                stdout=streams.buffer_fd,
                stderr=streams.buffer_fd,
                close_fds=False,
                # Not a session: as its leader, bash would take the terminal as its controlling
                # one, and its exit would hang up on whatever it had left in the background.
                preexec_fn=os.setpgrp,
            )
        except OSError as error:
            report(error.strerror)
        else:
            link.send(Join(process.pid))
            report(process.pid)
            pump = Pump(streams, link.run.folder, lambda text: link.send(Notify(text)))
            with suppress(RuntimeError):  # out of threads
                pump.start()
            returncode = process.wait()
            with suppress(RuntimeError):
                pump.finish(LAST_COPY_S)
            report(returncode)
            link.send(ending(returncode))
            link.remove_leftovers()
            pump.finish(None)
    finally:
        os._exit(0)
