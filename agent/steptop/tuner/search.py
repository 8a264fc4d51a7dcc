"""Decides what to try next, and when more cannot help. The trials themselves are passed in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from msgspec import structs

from steptop.diagnosis.predict.fit import FRESH_INTERPRETER_S
from steptop.diagnosis.predict.model import MOST_WORKERS, TIE, Pipeline
from steptop.tuner.results import StepProfile, Trial, TrialSettings, TuneRequest, choose

MOST_COUNTS = 8  # of workers, in one search
WORKERS_A_CORE = 8
CLOSE_CALL = 0.12  # a smaller gain is measured twice
UNEVEN = 0.25  # batches vary enough for a longer queue to help
SPARE_CORES = 0.75  # a step that leaves less competes with any worker
QUICKEST_HANDOVER_S = 0.0003  # of a batch from a worker


@dataclass(frozen=True)
class Measurement:
    """One start of a loader's workers. It tells the cost of keeping them, and of not doing so."""

    batches: int  # in a whole pass
    samples: float
    startup_s: float
    restart_s: float
    body_s: float  # of a whole pass, from its first batch to the end of its last step
    batch_s: float
    teardown_s: float
    fetch_s: float
    fetch_cpu_s: float
    spread: float = 0.0
    memory_bytes: int | None = None
    repeats: bool = False  # each worker may yield the whole dataset
    may_change: bool = False  # between passes, which persistent workers would not see


@dataclass(frozen=True)
class Machine:
    """What the trials have to work with."""

    cores: float
    free_bytes: int
    start_methods: Sequence[str]  # those that may be tried, the loader's own first


class Search:
    """The trials at one batch size. ``measure`` gives a measurement, or why there is none."""

    def __init__(
        self,
        start: TrialSettings,
        demand: StepProfile,
        request: TuneRequest,
        machine: Machine,
        measure: Callable[[TrialSettings], Measurement | str],
        report: Callable[[Trial], None],
    ) -> None:
        self._start = start
        self._demand = demand
        self._request = request
        self._machine = machine
        self._measure = measure
        self._report = report
        self._method = machine.start_methods[0]
        self._methods_left = list(machine.start_methods[1:])
        self._runs: dict[TrialSettings, list[Measurement]] = {}
        self._rows: dict[TrialSettings, Trial] = {}

    def run(self) -> None:
        self._try(self._start)
        self._try_start_methods()
        asked = iter(self._request.workers)
        counts = (
            asked if self._request.workers else (self._next_count() for _ in range(MOST_COUNTS))
        )
        for count in counts:
            if count is None:
                break
            if (settings := self._with_workers(count)) not in self._runs:
                self._try(settings)
                self._try_start_methods()
        self._try_longer_queues()
        self._try_pinning()
        self._confirm()

    def _try(self, settings: TrialSettings) -> None:
        runs = self._runs.setdefault(settings, [])
        outcome = self._measure(settings)
        if isinstance(outcome, str):
            runs.clear()
            rows = [Trial(settings, error=outcome)]
        else:
            runs.append(outcome)
            rows = [self._row(settings, runs)]
        if settings.num_workers:
            other = structs.replace(settings, persistent_workers=not settings.persistent_workers)
            twin = self._row(other, runs) if runs else Trial(other, error=rows[0].error)
            if other in self._rows or _rate(twin) > _rate(rows[0]) * (1 + TIE / 3):
                rows.append(twin)
        for row in rows:
            self._rows[row.settings] = row
            self._report(row)

    def _row(self, settings: TrialSettings, runs: list[Measurement]) -> Trial:
        startup_s, restart_s, body_s, batch_s, teardown_s = (
            fmean(getattr(run, name) for run in runs)
            for name in ("startup_s", "restart_s", "body_s", "batch_s", "teardown_s")
        )
        kept = settings.persistent_workers
        share = 1 / self._request.epochs if kept else 1
        epoch_s = body_s + restart_s + (startup_s - restart_s + teardown_s) * share
        copies, own_copies = (max(setting.num_workers, 1) for setting in (settings, self._start))
        return Trial(
            settings,
            startup_s=startup_s,
            restart_s=restart_s if kept else None,
            batch_s=batch_s,
            teardown_s=teardown_s,
            epoch_s=epoch_s,
            samples_per_s=runs[0].samples / epoch_s,
            memory_bytes=runs[-1].memory_bytes,
            changes_data=(self._repeats and copies != own_copies)
            or (runs[0].may_change and kept != self._start.persistent_workers),
        )

    @property
    def _measured(self) -> dict[TrialSettings, Measurement]:
        return {settings: runs[0] for settings, runs in self._runs.items() if runs}

    @property
    def _repeats(self) -> bool:
        return any(run.repeats for run in self._measured.values())

    @property
    def _step_fills_cores(self) -> bool:
        return self._demand.cpu_s > (self._machine.cores - SPARE_CORES) * self._demand.step_s

    @property
    def _leader(self) -> Trial | None:
        return choose(self._rows.values(), self._start)

    def _as_run(self, settings: TrialSettings) -> TrialSettings:
        """The settings under which a row was measured."""
        kept = self._start.persistent_workers and settings.num_workers > 0
        return structs.replace(settings, persistent_workers=kept)

    def _with_workers(self, count: int) -> TrialSettings:
        start = self._start
        if not count:
            return TrialSettings(0, start.batch_size, pin_memory=start.pin_memory)
        return structs.replace(
            start,
            num_workers=count,
            prefetch_factor=start.prefetch_factor or 2,
            multiprocessing_context=self._method,
        )

    def _try_start_methods(self) -> None:
        """Early, because the cost of a worker decides how many are worth having."""
        rows = [row for row in self._rows.values() if row.settings.num_workers]
        if not rows:
            return
        rival = max(rows, key=_rate)
        settings = self._as_run(rival.settings)
        if run := self._measured.get(settings):
            overhead_s = run.startup_s - run.restart_s + run.teardown_s
            if overhead_s < TIE * self._request.epochs * (rival.epoch_s or 0):
                return
        while self._methods_left:
            method = self._methods_left.pop(0)
            other = structs.replace(settings, multiprocessing_context=method)
            self._try(other)
            if self._runs[other]:
                winner = choose(
                    (row for row in self._rows.values() if row.settings.num_workers), self._start
                )
                self._method = (winner and winner.settings.multiprocessing_context) or self._method
                self._methods_left.clear()

    def _next_count(self) -> int | None:
        tried = {
            setting.num_workers
            for setting in self._runs
            if setting.multiprocessing_context in (None, self._method)
        }
        leader = self._leader
        if leader is None:
            return next((count for count in (0, 1) if count not in tried), None)
        if 0 not in tried and self._step_fills_cores:
            return 0  # a worker's wait for a core would pass for I/O, which more workers hide
        model, most = self._model(), self._most_workers()
        best_cases = [self._best_case_s(model, count) for count in range(most + 1)]
        lead, lead_s = leader.settings.num_workers, leader.epoch_s or 0.0

        predicted = next(
            n for n, best_s in enumerate(best_cases) if best_s <= min(best_cases) * (1 + TIE / 2)
        )
        below = max((count for count in tried if count < lead), default=-1)
        above = min((count for count in tried if count > lead), default=None)
        if above is None and lead < predicted and best_cases[predicted] * (1 + TIE) < lead_s:
            return predicted

        # The model knows no shared disk and no noisy neighbour, so its best cases may not be met.
        if above is None and lead < most and self._is_starved(leader):
            return min(lead + max(lead // 2, 1), most)
        more = [
            n
            for n in range(lead + 1, min(above or 0, most + 1))
            if best_cases[n] * (1 + TIE) < lead_s
        ]
        if more and above is not None and not self._ties(above, leader):
            return more[(len(more) - 1) // 2]
        promising = [
            n for n, best_s in enumerate(best_cases[:lead]) if best_s <= lead_s * (1 + TIE)
        ]
        if fewer := [count for count in promising if count > below]:
            # The least that could do; once such a count has failed, halve the gap.
            return fewer[0] if fewer[0] == promising[0] else fewer[len(fewer) // 2]
        return None

    def _is_starved(self, trial: Trial) -> bool:
        """Whether the loop waits for batches, so that another worker could help."""
        run = self._measured[self._as_run(trial.settings)]
        floor_s = max(self._demand.step_s, QUICKEST_HANDOVER_S)
        return run.batch_s > floor_s * (1 + TIE) and run.fetch_s > (
            trial.settings.num_workers * floor_s * 0.75 or floor_s * TIE
        )

    def _ties(self, count: int, leader: Trial) -> bool:
        rates = (_rate(row) for row in self._rows.values() if row.settings.num_workers == count)
        return max(rates) * (1 + TIE) >= _rate(leader)

    def _model(self) -> Pipeline:
        """From the trial whose batches were made with the least crowding."""
        measured = self._measured
        calmest = min(measured.values(), key=lambda run: run.fetch_s)
        model = Pipeline(
            fetch_s=calmest.fetch_s,
            fetch_cpu_s=min(calmest.fetch_cpu_s, calmest.fetch_s),
            step_s=self._demand.step_s,
            step_cpu_s=self._demand.cpu_s,
            overlap_s=self._demand.overlap_s,
            cores=self._machine.cores,
            batches=calmest.batches,
            passes=self._request.epochs,
            prefetch=self._start.prefetch_factor or 2,
            spread=calmest.spread,
            handover_s=QUICKEST_HANDOVER_S,
        )
        costs = [
            (
                (run.startup_s - run.restart_s) / setting.num_workers,
                run.teardown_s / setting.num_workers,
            )
            for setting, run in measured.items()
            if setting.multiprocessing_context == self._method
        ]
        if costs:
            launch_s, exit_s = min(costs, key=sum)
            return replace(model, launch_s=launch_s, exit_s=exit_s)
        return model if self._method == "fork" else replace(model, launch_s=FRESH_INTERPRETER_S)

    def _best_case_s(self, model: Pipeline, count: int) -> float:
        may_change = any(run.may_change for run in self._measured.values())
        kept = self._start.persistent_workers or not may_change
        return replace(model, workers=count, persistent=kept).total_s / self._request.epochs

    def _most_workers(self) -> int:
        if self._repeats:
            return 1 if self._start.num_workers <= 1 else 0
        limits = [MOST_WORKERS, max(math.ceil(WORKERS_A_CORE * self._machine.cores), 16)]
        for settings, runs in self._runs.items():
            if runs:
                limits.append(runs[0].batches)
                if settings.num_workers and (memory := runs[0].memory_bytes):
                    limits.append(self._machine.free_bytes * settings.num_workers // (2 * memory))
        failed = [
            setting.num_workers
            for setting, runs in self._runs.items()
            if not runs and setting.multiprocessing_context == self._method
        ]
        if failed and not any(setting.num_workers for setting in self._measured):
            limits.append(min(min(failed) - 1, 2))  # perhaps no worker can run at all
        return max(min(limits), 0)

    def _try_longer_queues(self) -> None:
        for _ in range(2):
            leader = self._leader
            if not leader or not leader.settings.prefetch_factor:
                return
            settings = self._as_run(leader.settings)
            run = self._measured[settings]
            deeper = structs.replace(settings, prefetch_factor=2 * leader.settings.prefetch_factor)
            floor_s = max(self._demand.step_s, run.fetch_s / settings.num_workers)
            uneven = run.spread > UNEVEN or settings.prefetch_factor == 1
            if deeper in self._runs or not uneven or run.batch_s < floor_s * (1 + TIE):
                return
            self._try(deeper)

    def _try_pinning(self) -> None:
        leader, saving_s = self._leader, self._demand.pinning_saves_s
        if not leader or saving_s is None:
            return
        pinned = leader.settings.pin_memory
        if pinned or saving_s > TIE * (leader.batch_s or 0):
            self._try(structs.replace(self._as_run(leader.settings), pin_memory=not pinned))

    def _confirm(self) -> None:
        """A narrow lead may be noise, or a cache that the first trial found cold."""
        leader, own = self._leader, self._rows[self._start]
        if leader and _rate(own) * (1 + TIE) < _rate(leader) < _rate(own) * (1 + CLOSE_CALL):
            rival = self._as_run(leader.settings)
            if rival != self._start:
                self._try(self._start)
                self._try(rival)


def _rate(trial: Trial) -> float:
    return trial.samples_per_s or 0.0
