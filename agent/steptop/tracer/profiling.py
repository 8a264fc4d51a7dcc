"""Runs torch.profiler over a few steps, when the user has asked for that."""

from __future__ import annotations

import gc
import itertools
import warnings
from collections.abc import Callable, Generator
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import torch

from steptop.protocol.commands import Declined, ProfileSteps
from steptop.protocol.entries import Profiling
from steptop.system import paths, registry
from steptop.tracer import identity
from steptop.tracer.core import for_the_job, tolerating, tracer
from steptop.tracer.probes import graphs
from steptop.tracer.probes.patches import Function, Patches
from steptop.tracer.safe_point import SafePoint

SAFE_WITH_GRAPHS = (12, 6)  # from this CUDA on; before, stopping the profiler can crash or hang
OWN_PROFILER = "the script has a profiler of its own running"

_capturing = False


def profile_steps(action: ProfileSteps, point: SafePoint) -> Generator[None, None, str | None]:
    """A task of the safe point. Returns the trace's path."""
    global _capturing
    yield from _await_step(action.at_step, point)
    if why := _objection():
        raise Declined(why)
    path, began_us = _trace_path(point.folder), perf_counter_ns() // 1000
    tracer.notes.append(Profiling(0, began_us))
    try:
        _capturing = True
        yield from _capture(action.steps, path)
    finally:
        _capturing = False
        tracer.notes.append(Profiling(0, began_us, perf_counter_ns() // 1000))
    return str(path)


def _await_step(number: int | None, point: SafePoint) -> Generator[None, None, None]:
    """Until the step before that training step, which is the profiler's warm-up."""
    point.waiting += 1
    try:
        made = int(point.after_training)
        while number is not None and made < number - 2:
            yield
            made += point.after_training
    finally:
        point.waiting -= 1


def _objection() -> str | None:
    if _capturing:
        return "another profile is being captured"
    if torch._C._autograd._profiler_enabled() or _own_profiler_warms_up():
        return OWN_PROFILER
    if graphs.have_been_made() and torch.version.cuda:
        version = tuple(map(int, torch.version.cuda.split(".")[:2]))
        if version < SAFE_WITH_GRAPHS:
            return "the profiler can crash a job that uses CUDA graphs before CUDA 12.6"
    return None


def _own_profiler_warms_up() -> bool:
    """torch has no flag for that, but counts the steps of any profiler that has been made."""
    if "ProfilerStep" not in torch.autograd.profiler.KinetoStepTracker._step_dict:
        return False
    profilers = (x for x in gc.get_objects() if issubclass(type(x), torch.profiler.profile))
    warm_up = torch.profiler.ProfilerAction.WARMUP
    return any(getattr(profiler, "current_action", None) == warm_up for profiler in profilers)


def _trace_path(folder: Path) -> Path:
    run = registry.read_run(folder)
    if run is None or not run.recording.is_file():
        raise Declined("the run has no recording to keep a trace beside")
    rank, _ = identity.place() or (0, 1)
    candidates = (paths.trace_path(run.recording, str(rank), n) for n in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _capture(steps: int, path: Path) -> Generator[None, None, None]:
    device = tracer.devices.device.type if tracer.devices.device else "cpu"
    activity = torch.profiler.ProfilerActivity
    wanted = {activity.CPU, getattr(activity, device.upper(), activity.CPU)}
    activities = wanted & torch.profiler.supported_activities()
    profiler = _quietly(
        torch.profiler.profiler._KinetoProfile, activities=activities, record_shapes=True
    )
    running, label, patches = ExitStack(), ExitStack(), Patches(lambda *_: None)
    started = gave_way = False

    def stop() -> None:
        label.close()
        if not started:  # a profiler that was prepared can only be ended by running it
            _quietly(profiler.start_trace)
        _quietly(profiler.stop_trace)

    def giving_way(original: Function) -> Function:
        """Two profilers at once would make the script's raise."""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal gave_way
            gave_way = True
            with tolerating(Exception):
                running.close()
            return original(*args, **kwargs)

        return wrapper

    with running:
        _quietly(profiler.prepare_trace)
        running.callback(stop)
        running.callback(patches.remove)
        patches.wrap(torch.autograd.profiler.profile, "_prepare_trace", giving_way)
        for number in range(steps + 1):
            yield  # the first step warms up: kernels at the very start can be lost
            label.close()
            if gave_way:
                raise Declined(OWN_PROFILER)
            if not started:
                started = True
                _quietly(profiler.start_trace)
            if number < steps:
                label.enter_context(torch.profiler.record_function(f"ProfilerStep#{number + 1}"))
        if device == "cuda":  # stopping waits too, and would take the job's error for its own
            for_the_job(torch.cuda.synchronize)
    _quietly(profiler.export_chrome_trace, str(path))
    path.chmod(0o600)


def _quietly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The profiler's warnings are not the script's, which may have made them errors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)
