"""The look at the modules: times a step or a few, and sends a tree for each."""

from __future__ import annotations

import inspect
from collections import Counter
from time import perf_counter_ns

import torch

from steptop.protocol.entries import ModuleTime, ModuleTimes, Slices
from steptop.protocol.messages import Dated
from steptop.protocol.phases import BACKWARD, FORWARD
from steptop.tracer import sampler
from steptop.tracer.closer_look import LONGEST_REST_NS, closer_looks
from steptop.tracer.core import tracer
from steptop.tracer.modules import settings
from steptop.tracer.modules.observer import observers, observing
from steptop.tracer.modules.stopwatch import EventStopwatch, HostStopwatch, WaitingStopwatch
from steptop.tracer.modules.timer import ModuleCall, State, StepTimer
from steptop.tracer.modules.tree import Branch
from steptop.tracer.probes.patches import Patches
from steptop.tracer.safe_point import Task

EARLY_STEPS = 8  # are timed two to a look, where that is cheap
WAITING_STEPS = 3  # are timed as early on a device without events
CHEAP = 0.02  # of a step
LONGEST_WAIT = 200  # steps, for the device to pass the last event
LAPS_A_MODULE = 4


def install(patches: Patches) -> None:
    patches.on_removal(closer_looks.add("modules", ModuleLook().run))
    patches.on_removal(observers.clear)


class ModuleLook:
    def __init__(self) -> None:
        self._limit: int | None = None  # on the modules of a model, once a step had too many calls
        self._steps = 0
        self._began_ns, self._waits_from_ns = 0, 0
        self._versions: dict[int, int] = {}

    def run(self) -> Task:
        began_ns, spent_ns = perf_counter_ns(), closer_looks.budget.spent_ns
        yield from self._time_a_step()
        cheap = closer_looks.budget.spent_ns - spent_ns < CHEAP * (perf_counter_ns() - began_ns)
        if cheap and 0 < self._steps < EARLY_STEPS:
            yield from self._time_a_step()

    def _time_a_step(self) -> Task:
        if self._limit == 0 or not (stopwatch := _stopwatch()):
            return
        if stopwatch.waits and not self._may_wait(perf_counter_ns()):
            return
        device = tracer.devices.device
        timer = StepTimer(stopwatch, self._limit or stopwatch.most_laps // LAPS_A_MODULE)
        with observing(timer), tracer.devices.unsampled():
            yield
        closer_looks.charge(timer.cost_ns())
        if timer.overflowed:
            self._limit = min(len(timer.tree), self._limit or len(timer.tree)) // 2
        if not timer.is_whole or device != tracer.devices.device:
            return
        for _ in range(LONGEST_WAIT):
            if (times_us := stopwatch.read()) is not None:
                with torch._C.DisableTorchFunction():
                    tracer.notes.append(Dated(timer.at_ns, self._entry(timer, times_us)))
                self._steps += 1
                return
            yield

    def _may_wait(self, now_ns: int) -> bool:
        """Looks that wait for the device become rarer sooner than the others, however cheap."""
        if self._steps >= WAITING_STEPS and now_ns < self._waits_from_ns:
            return False
        self._began_ns = self._began_ns or now_ns
        self._waits_from_ns = now_ns + min(2 * (now_ns - self._began_ns), LONGEST_REST_NS)
        return True

    def _entry(self, timer: StepTimer, times_us: list[float]) -> ModuleTimes:
        by_state: dict[State, float] = {}
        for state, time_us in zip(timer.laps, times_us, strict=False):
            by_state[state] = by_state.get(state, 0) + time_us
        gradients = settings.Gradients(timer, self._versions)
        rows: dict[tuple[str, str], ModuleTime] = {}
        totals: Counter[str | None] = Counter()
        own: Counter[tuple[str | None, str, str]] = Counter()
        whole: Counter[tuple[str | None, str, str]] = Counter()
        known: set[Branch] = set()
        for (phase, call), time_us in by_state.items():
            totals[phase] += round(time_us)
            for branch in _credited(call):
                whole[phase, branch.model, branch.name] += round(time_us)
                if branch not in known:
                    known.add(branch)
                    row = _row(branch, gradients)
                    rows.setdefault((branch.model, branch.name), row).calls += branch.calls
            if call:
                own[phase, call.branch.model, call.branch.name] += round(time_us)
        for key, row in rows.items():
            forward, backward = (FORWARD, *key), (BACKWARD, *key)
            row.forward_us, row.backward_us = whole[forward], whole[backward]
            row.own_forward_us, row.own_backward_us = own[forward], own[backward]
        entry = ModuleTimes(0, 0, totals[FORWARD], totals[BACKWARD], list(rows.values()))
        entry.synchronized, entry.optimized = timer.stopwatch.waits, gradients.optimized
        entry.unbatched = settings.unbatched()
        entry.slices = _slices(timer, times_us)
        return entry


def _slices(timer: StepTimer, times_us: list[float]) -> list[Slices]:
    found: dict[str, Slices] = {}
    for lap, count in timer.slices.items():
        phase, call = timer.laps[lap]
        if phase == BACKWARD:
            key = ".".join(filter(None, (call.branch.model, call.branch.name))) if call else ""
            slices = found.setdefault(key, Slices(key, 0, 0))
            slices.count += count
            slices.backward_us += round(count * times_us[lap])
    return list(found.values())


def _stopwatch() -> HostStopwatch | None:
    devices = tracer.devices
    if devices.device is None:
        return HostStopwatch()
    if devices.timing == "events":
        events = EventStopwatch(devices.backend, devices.device)
        return events if events.is_free() else None
    if devices.timing != "sampled":
        return None
    if devices.device.type != "mps":
        return WaitingStopwatch(lambda: devices.backend.synchronize(devices.device))
    shared = sampler.others_run_users_code(tracer.sites)  # MPS is not thread-safe
    return None if shared else WaitingStopwatch(torch.mps.synchronize)


def _credited(call: ModuleCall | None) -> list[Branch]:
    """Parents before their children."""
    branches: dict[Branch, None] = {}
    while call:
        if call.branch not in branches:
            branches.update(dict.fromkeys(call.branch.lineage()))
        call = call.caller
    return [*reversed(branches)]


def _row(branch: Branch, gradients: settings.Gradients) -> ModuleTime:
    row = ModuleTime(branch.model, branch.name, branch.kind.__name__, compiled=branch.compiled)
    if branch.calls:
        row.weights = sum(weight.numel() for weight in gradients.of(branch))
        row.waste, row.slow_dtype = gradients.waste(branch), settings.slow_dtype(branch)
        row.caller = tracer.sites.at(*branch.caller) if branch.caller else 0
        forward = next(vars(k)["forward"] for k in branch.kind.__mro__ if "forward" in vars(k))
        if inspect.isfunction(forward) and (
            code := getattr(inspect.unwrap(forward), "__code__", None)
        ):
            row.definition = tracer.sites.at(code.co_filename, code.co_firstlineno, code.co_name)
    return row
