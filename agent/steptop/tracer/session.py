"""Installs and removes the agent.

It lies dormant, with no thread or socket, until a probe is first called: most processes that import
torch under ``steptop run`` never train.
"""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter_ns

import torch

import steptop.tracer.annotations  # noqa: F401 (so that torch.compile is told to skip it too)
from steptop.debug_log import log
from steptop.protocol import marks
from steptop.protocol.codec.packing import encode
from steptop.protocol.commands import PROFILE_AT_VARIABLE, Command, ProfileSteps
from steptop.protocol.entries import Failed, Notice, RankInfo
from steptop.protocol.messages import Goodbye, Identity, Message
from steptop.tracer import commands, crashes, identity, postmortem
from steptop.tracer.busy_threads import BusyThreads
from steptop.tracer.closer_look import closer_looks
from steptop.tracer.core import error_line, guarded, tolerating, tracer
from steptop.tracer.devices import Devices
from steptop.tracer.failure import PendingFailure
from steptop.tracer.memory.errors import MemoryErrors
from steptop.tracer.memory.holders import GrowthWatch
from steptop.tracer.model_lines import ModelLines
from steptop.tracer.modules import line_runs, look
from steptop.tracer.overhead import OverheadMeter
from steptop.tracer.probes import (
    backward,
    batches,
    checkpoint,
    compiled,
    copies,
    counters,
    dynamo,
    fork_warning,
    forward,
    graphs,
    lengths,
    loss,
    mps_fallback,
    optimizer,
    rich_bars,
    trials,
    workers,
)
from steptop.tracer.probes.collectives import CollectivesProbe
from steptop.tracer.probes.gc_pauses import GcProbe
from steptop.tracer.probes.loader import Loaders
from steptop.tracer.probes.patches import Installer, Patches
from steptop.tracer.safe_point import SafePoint, Task
from steptop.tracer.sampler import Sampler
from steptop.tracer.sender import Sender, send_once
from steptop.tracer.setup_sampler import SetupSampler
from steptop.tracer.sites import Sites
from steptop.tracer.stack_dumps import StackDumps

LAST_READS_S = 0.3  # the device's queue may be wedged


class Session:
    """One process's agent for one run: its probes and, once awake, its sender."""

    def __init__(self, folder: Path, collector_pid: int, began_ns: int) -> None:
        self.folder, self._collector_pid = folder, collector_pid
        self.info = RankInfo(0, os.getpid())
        self._loaders, self._pauses = Loaders(), GcProbe()
        self._memory_errors = MemoryErrors()
        self._collectives = CollectivesProbe()
        self._patches = Patches(self._switched_off)
        self._sender: Sender | None = None
        self._dumps: StackDumps | None = None
        self._prepare(began_ns)
        dynamo.skip_agent()
        probes: dict[str, Installer] = {
            "forward": forward.install,
            "backward": backward.install,
            "optimizer": optimizer.install,
            "loss": loss.install,
            "progress": counters.install,
            "Rich's progress bars": rich_bars.install,
            "post-mortem": partial(postmortem.install, see=self.see_error),
            "crashes": crashes.install,
            "modules": look.install,
            "line runs": partial(line_runs.install, hot=lambda: self._model_lines.hot()),
            "loader": self._loaders.install,
            "batch sizes": batches.install,
            "lengths": lengths.install,
            "teardown": self._loaders.install_teardown,
            "workers": partial(workers.install, folder=folder),
            "checkpoint": checkpoint.install,
            "compile": compiled.install,
            "graphs": graphs.install,
            "copies": copies.install,
            "garbage collector": self._pauses.install,
            "anomaly mode": backward.install_anomaly,
            "collectives": self._collectives.install,
            "MPS fallback": mps_fallback.install,
            "out of memory": self._memory_errors.install,
            "fork warning": fork_warning.install,
            "trials": trials.install,
        }
        for name, install in probes.items():
            self._patches.install(name, install)
        self._setup.start()

    def _prepare(self, began_ns: int) -> None:
        self._began_ns, self._ranked, self._announced = began_ns, False, b""
        self._waking = threading.RLock()
        self.safe_point = SafePoint(self.folder)
        self._untold: str | None = None  # why it stepped aside
        self._failure = PendingFailure(self.folder, self.info, self._send_failure)
        self._setup = SetupSampler()
        loss.step_values.reset()
        tracer.reset()
        closer_looks.reset()
        self._collectives.begin(self.info, began_ns)
        tracer.sites, tracer.devices = Sites(tracer.notes.append), Devices(self.info)
        self._model_lines = ModelLines(tracer.sites)
        tracer.is_compiling, tracer.fail = dynamo.is_compiling, self._fail
        tracer.wake = lambda: self._sender is not None or bool(self._wake())
        tracer.on = True

    def after_fork(self) -> None:
        """The child may be a rank, which then starts afresh. The parent's socket is left alone."""
        was_on = tracer.on
        if self._sender:
            self._sender.disown()
        if self._dumps:
            self._dumps.close()
        self._sender = self._dumps = None
        _parents_tasks.extend(self.safe_point.tasks)
        tracer.devices.retire()
        self._loaders.iterators.clear()
        self.info = RankInfo(0, os.getpid(), probes_off=self.info.probes_off)
        self._prepare(perf_counter_ns())
        tracer.on = was_on

    @guarded
    def _wake(self) -> bool:
        if in_worker():
            return False
        with self._waking:
            if self._sender is None:
                self._dumps = self._dumps or StackDumps(self.folder)
                if crashes.are_unclaimed():
                    self._dumps.catch_crashes()
                self._setup.stop()
                self._pauses.forget()
                self.info.threads = torch.get_num_threads()
                self._ranked = identity.describe(self.info)
                sampler = Sampler(tracer.sites)
                lines, busy = self._model_lines, BusyThreads(tracer.sites)
                growth = GrowthWatch()
                sampler.after_sample += lines.keep, busy.keep, self._loaders.iterators.sampled
                fillers = (
                    self._fill,
                    self._setup.fill,
                    loss.step_values.fill,
                    OverheadMeter().fill,
                    tracer.devices.fill,
                    self._collectives.fill,
                    self._loaders.iterators.fill,
                    lambda _message: self._pauses.tell(sampler),
                    lambda _message: lines.tell(),
                    lambda _message: busy.tell(),
                    lambda _message: closer_looks.poll(self.safe_point, self.info.world_size),
                    lambda _message: growth.poll(self.safe_point),
                )
                self._sender = Sender(
                    self.folder, self._collector_pid, sampler, fillers, self.safe_point
                )
                self._sender.start()
                if (step := os.environ.get(PROFILE_AT_VARIABLE, "")).isdecimal():
                    commands.carry_out(Command(ProfileSteps(at_step=int(step))), self.safe_point)
                # A forked process ends without atexit, but runs multiprocessing's finalizers.
                if multiprocessing.parent_process():
                    multiprocessing.util.Finalize(None, stop, exitpriority=100)
        return True

    def _fill(self, message: Message) -> None:
        with suppress(RuntimeError, ValueError):  # the process group may be going just now
            self._ranked = identity.describe(self.info) or self._ranked
        note = Identity(self.info, self._ranked, self._began_ns, tracer.sites.libraries)
        if parent := multiprocessing.parent_process():
            note.parent, note.daemon = parent.pid, multiprocessing.current_process().daemon
        if (encoded := encode(note)) != self._announced:
            self._announced = encoded
            tracer.notes.appendleft(note)
        message.dumps_stack = self._dumps is not None and self._dumps.ready

    def _switched_off(self, probe: str, why: str) -> None:
        log.info("the %s probe is off: %s", probe, why, exc_info=sys.exc_info()[1])
        self.info.probes_off = {**self.info.probes_off, probe: why}

    def _fail(self, error: Exception) -> None:
        if not tracer.on:
            return
        tracer.switch_off()
        log.error("stopped watching", exc_info=error)
        self._untold = (
            f"stopped watching after a fault of its own ({error_line(error)}); the job goes on"
        )
        if self._sender and self._sender.will_send:
            tracer.stamp(marks.FLUSH)
            tracer.notes.append(Notice(self._untold, stepped_aside=True))
            self._sender.goodbye = Goodbye()
            self._untold = None
        else:
            self._tell_without_sender()

    def _tell_without_sender(self) -> bool:
        """It is tried again at exit, when descriptors or memory may be there again."""
        if self._untold:
            told = send_once(self.folder, [Notice(self._untold, stepped_aside=True), Goodbye()])
            self._untold = None if told else self._untold
        return not self._untold

    @guarded
    def see_error(self, error: BaseException, is_fatal: bool = True) -> None:
        """Each error that may end the process passes here."""
        if tracer.on and not self._failure.is_told and not in_worker():
            self._memory_errors.passing(error, at_exit=True)
            self._failure.see(error, is_fatal)

    def _send_failure(self, failed: Failed) -> None:
        if self._sender:
            tracer.notes.append(failed)
        else:
            send_once(self.folder, [failed])

    @guarded
    def script_ended(self) -> None:
        """Python has yet to wait for the script's threads and processes, which may be for ever."""
        # At a prompt, the last exception is one that the user has long got over.
        if (error := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
            self.see_error(error)
        if self._sender and tracer.on and (wait := postmortem.exit_wait()):
            self._failure.tell()
            self._catch_up()
            tracer.notes.append(wait)

    @guarded
    def flush(self) -> bool:
        if self._sender is None or not self._sender.will_send:
            return False
        self._catch_up()
        self._sender.flush()
        return True

    def _catch_up(self) -> None:
        if threading.get_ident() == tracer.training_thread:
            counters.script_counters.flush()
            loss.step_values.fetch()
            tracer.mark(marks.FLUSH)
            tracer.devices.catch_up(LAST_READS_S)
            if tracer.devices.event_clock:  # the wall time includes that wait, as the costs do
                tracer.mark(marks.FLUSH)
                tracer.devices.catch_up(LAST_READS_S / 30)
        else:
            tracer.stamp(marks.FLUSH)

    def close(self) -> bool:
        sends = self._sender is not None and self._sender.will_send
        try:
            self._say_goodbye()
            return sends
        finally:
            tracer.switch_off()
            self._setup.stop()
            self._patches.remove()
            tracer.devices.retire()
            if self._dumps:
                self._dumps.close()

    @guarded
    def _say_goodbye(self) -> None:
        with tolerating(Exception):
            self.safe_point.close()
        self._failure.tell()
        if self._sender and tracer.on:
            self._loaders.iterators.report_deaths()
            self._catch_up()
            self._collectives.finish()
            self._sender.goodbye = Goodbye(self._failure.last_words())
        if self._sender:
            self._sender.flush(last=True)
        if not self._tell_without_sender():
            with tolerating(OSError):
                os.write(2, f"steptop: {self._untold}\n".encode(errors="replace"))


_session: Session | None = None
_parents_tasks: list[Task] = []  # never freed, or they would clean up in a forked child too


def start(
    folder: Path, collector_pid: int, *, began_ns: int | None = None, loading_ns: int | None = None
) -> None:
    """``loading_ns`` is when the agent's import began, which is a part of its cost."""
    global _session
    if _session and _session.folder == folder and tracer.on:
        return
    stop()
    now_ns = perf_counter_ns()
    _session = Session(folder, collector_pid, began_ns or now_ns)
    tracer.own_ns += perf_counter_ns() - (loading_ns or now_ns)


def stop() -> bool:
    """Sends what is left, and removes every patch. False if there was nothing to send."""
    global _session
    session, _session = _session, None
    return session is not None and session.close()


def flush() -> bool:
    """Sends all so far. False if there was nothing to send."""
    return _session is not None and bool(_session.flush())


def see_error(error: BaseException) -> None:
    """For an error that ends a ``with`` block, and the run with it."""
    if _session:
        _session.see_error(error)


def active() -> bool:
    return _session is not None


def in_worker() -> bool:
    """Also true while a spawned process imports the script, before it knows what it is."""
    importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    return bool(importing) or torch.utils.data.get_worker_info() is not None


@guarded
def idle(on: bool) -> None:
    """Marks the time between a notebook's cells."""
    if tracer.on and tracer.is_training_thread():
        tracer.in_phase = False
        tracer.mark(marks.IDLE if on else marks.word(marks.END, marks.IDLE))
        tracer.devices.catch_up(LAST_READS_S if on else 0.0)


def missing_probes() -> dict[str, str]:
    """The probes that this torch cannot bear, and why."""
    import torch._dynamo  # noqa: F401 (some probes wait for it)

    if _session:
        return dict(_session.info.probes_off)
    trial = Session(Path(os.devnull), os.getpid(), 0)
    trial.close()
    return dict(trial.info.probes_off)


def _at_exit() -> None:
    if _session and postmortem.awaited_children():  # until multiprocessing has waited for them
        multiprocessing.util.Finalize(None, stop, exitpriority=-1)
    else:
        stop()


def _script_ended() -> None:
    if _session:
        _session.script_ended()


def _after_fork() -> None:
    if _session:
        guarded(_session.after_fork)()


atexit.register(_at_exit)
with suppress(RuntimeError):  # the main thread has ended already
    threading._register_atexit(_script_ended)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_after_fork)
