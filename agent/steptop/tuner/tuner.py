"""Runs the searches for a loader, and reports what happens as events."""

from __future__ import annotations

import os
import signal
import time
import traceback
from collections.abc import Callable
from dataclasses import replace

import psutil
from msgspec import structs

from steptop.diagnosis.predict.fit import in_full_cores
from steptop.protocol.masking import mask
from steptop.system.cgroup import Cgroup
from steptop.system.cores import efficiency_cores
from steptop.tuner import TuningError
from steptop.tuner.clone import LoaderSpec
from steptop.tuner.results import (
    Event,
    StepProfile,
    Subject,
    Trial,
    TrialSettings,
    Trying,
    TuneRequest,
    TunerNote,
)
from steptop.tuner.search import Machine, Measurement, Search
from steptop.tuner.start_methods import start_methods
from steptop.tuner.synthetic_step import SyntheticStep
from steptop.tuner.trial import TrialPass
from steptop.tuner.watchdog import TrialAborted, Watchdog, free_bytes

PATIENCE_S = 15.0
FIRST_PATIENCE_S = 120.0  # before any batch has been seen
IMPORT_S = 10.0  # more for each worker that is a fresh interpreter, if they had one core
PATIENCE_IN_WAITS = 10
ERROR_CHARACTERS = 200
LISTEN_S = 0.25

UNGUARDED = (
    'The script has no `if __name__ == "__main__":` around its loop, so each worker started by '
    "{method} would run all of it again."
)
OUT_OF_REACH = "{name} is not defined in a module that a worker started by {method} could import."
REPEATS = (
    "The dataset was not seen to split itself among workers, and unless it does, each worker "
    "repeats all of it. Split it by torch.utils.data.get_worker_info(), and tune again."
)
MAY_CHANGE = (
    "Your code may change the dataset between epochs, which persistent workers would not see. "
    "If it does not, their rows are safe too."
)
BUSY = "Other programs were using cores that this job could have had, which skews the figures."
SPLITS = (
    "The dataset looks at which worker it is in, so its contents or their order may depend on "
    "the number of workers."
)


class Tuner:
    """The searches for one loader, one for each batch size."""

    def __init__(
        self,
        original: LoaderSpec,
        request: TuneRequest,
        emit: Callable[[Event], None],
        reimport_is_safe: bool,
    ) -> None:
        own = original.settings
        if request.batch_sizes and own.batch_size is None:
            why = "has a batch_sampler" if original.is_batched else "has batch_size=None"
            raise TuningError(f"the batch size cannot be varied: the loader {why}")
        if original.length(own.batch_size) == 0:
            raise TuningError("the loader is empty")
        self._methods = start_methods(original.start_method)
        if obstacle := _obstacle_to_workers(original, reimport_is_safe):
            reason, cure = obstacle
            if own.num_workers:
                raise TuningError(reason)
            emit(TunerNote(f"{reason} No workers were tried: {cure}, and tune again."))
            request = structs.replace(request, workers=(0,))
        self._dataset_may_change = original.may_change()
        self._original = original
        self._request = request
        self._emit = emit
        self._cores = _usable_cores()
        self._longest_wait_s: float | None = None
        has_alarm = signal.getitimer(signal.ITIMER_REAL)[0] > 0
        self._callers_alarm = signal.getsignal(signal.SIGALRM) if has_alarm else None

    def saw_wait(self, seconds: float) -> None:
        self._longest_wait_s = max(self._longest_wait_s or 0.0, seconds)

    def watchdog(self, settings: TrialSettings) -> Watchdog:
        patience_s = FIRST_PATIENCE_S
        if self._longest_wait_s is not None:
            patience_s = max(PATIENCE_S, PATIENCE_IN_WAITS * self._longest_wait_s)
        if settings.multiprocessing_context not in (None, "fork"):
            patience_s += IMPORT_S * settings.num_workers / self._cores
        trying = Trying(settings, self._request.timeout_s or patience_s)
        self._emit(trying)
        return Watchdog(trying.patience_s, lambda: self._emit(trying))

    def run(
        self,
        demand: StepProfile,
        demand_at: Callable[[TrialSettings], StepProfile],
        where: str | None,
    ) -> None:
        """``demand_at`` is asked for each batch size but the loader's own."""
        original, own = self._original, self._original.settings
        length = original.length(own.batch_size)
        self._emit(Subject(own, original.start_method, length, demand, where))
        if _idle_cores() < self._cores - 0.6:
            self._emit(TunerNote(BUSY))
        self._search(own, demand)
        for size in self._request.batch_sizes:
            if size != own.batch_size:
                start = structs.replace(own, batch_size=size)
                try:
                    if original.length(size) == 0:
                        raise TuningError("the dataset does not fill one batch")
                    demand = demand_at(start)
                except (Exception, TrialAborted) as error:
                    self._emit(Trial(start, error=self._failure(error)))
                else:
                    self._search(start, demand)

    def _search(self, start: TrialSettings, demand: StepProfile) -> None:
        def measure(settings: TrialSettings) -> Measurement | str:
            pinned_more = settings.pin_memory - start.pin_memory
            return self._measure(
                settings, SyntheticStep(demand, pinned_more * (demand.pinning_saves_s or 0))
            )

        machine = Machine(
            in_full_cores(self._cores, efficiency_cores()), free_bytes(), self._methods
        )
        Search(start, demand, self._request, machine, measure, self._report).run()

    def _report(self, trial: Trial) -> None:
        self._emit(trial)
        if trial.changes_data and trial.settings.persistent_workers and self._dataset_may_change:
            self._emit(TunerNote(MAY_CHANGE))

    def _measure(self, settings: TrialSettings, step: SyntheticStep) -> Measurement | str:
        watchdog = self.watchdog(settings)
        trial = TrialPass(self._original, settings, step, watchdog)
        try:
            with watchdog.watching():
                measurement = trial.run()
        except (Exception, TrialAborted, SystemExit) as error:
            return self._failure(error)
        self.saw_wait(trial.longest_wait_s)
        if measurement.repeats:
            self._emit(TunerNote(REPEATS))
        elif trial.split_by_worker or (self._original.is_stream and settings.num_workers):
            self._emit(TunerNote(SPLITS))
        return replace(measurement, may_change=self._dataset_may_change)

    def _failure(self, error: BaseException) -> str:
        """Why a trial failed. What the caller's own timer has raised is the caller's to catch."""
        handler = getattr(self._callers_alarm, "__code__", None)
        if any(frame.f_code is handler for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error
        return describe(error)


def _obstacle_to_workers(original: LoaderSpec, reimport_is_safe: bool) -> tuple[str, str] | None:
    """Why none can be started, and the cure."""
    if (method := original.start_method) == "fork":
        return None
    if not reimport_is_safe:
        return UNGUARDED.format(method=method), "add that line"
    if name := original.out_of_reach():
        return OUT_OF_REACH.format(name=name, method=method), "move it to a file, import it"
    return None


def describe(error: BaseException) -> str:
    """One line. An error from a worker has that worker's traceback in its text."""
    lines = [line.strip() for line in str(error).replace("\\n", "\n").splitlines() if line.strip()]
    if isinstance(error, TrialAborted | TuningError):
        return mask(str(error))
    if lines and lines[0].startswith("Caught "):
        line = lines[-1]
    else:
        line = ": ".join([type(error).__name__, *lines[:1]])
    memory = "MemoryError" in line or "out of memory" in line or "out of shared memory" in line
    return f"{'out of memory' if memory else 'crashed'}: {mask(line)}"[:ERROR_CHARACTERS]


def _usable_cores() -> float:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    quota = Cgroup(os.getpid()).quota()
    return min(cores, quota.cores) if quota else cores


def _idle_cores() -> float:
    """Counting those that this process keeps busy itself."""
    cpu_began = time.process_time()
    shares = psutil.cpu_percent(LISTEN_S, percpu=True)
    return sum(1 - share / 100 for share in shares) + (time.process_time() - cpu_began) / LISTEN_S
