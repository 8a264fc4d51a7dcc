"""The script's own count of its progress: a framework's, a progress bar's or a scheduler's.

They are read on the training thread, at backward calls, and are not kept alive.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from typing import Any

from torch.optim import lr_scheduler

from steptop.protocol import values
from steptop.protocol.entries import Count
from steptop.system.weak import WeakTable
from steptop.tracer.core import guarded, tolerating, tracer
from steptop.tracer.probes.loss import step_values
from steptop.tracer.probes.patches import Function, Patches, followed_by

Reading = tuple[int, int]  # done, and the total or 0

SEND_EVERY_NS = 250_000_000
TQDM, SCHEDULER = "tqdm", "scheduler"
_LIGHTNINGS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_CALLBACKS = "transformers.trainer_callback"
_UNREADABLE = (AttributeError, TypeError, ValueError, LookupError, ArithmeticError)


class ScriptCounter:
    """One object that counts."""

    def __init__(self, source: str, holder: object, read: Callable[[Any], Reading]) -> None:
        self.source, self.holder, self._read = source, weakref.ref(holder), read
        self.is_frameworks = source not in (TQDM, SCHEDULER)
        # Whether it counts updates, and so is the step number. None until it has moved.
        self.numbers: bool | None = self.is_frameworks or None
        self._sent: Reading | None = None
        self._seen: tuple[int, int] | None = None  # done, and the updates by then

    def read(self) -> Reading | None:
        if (holder := self.holder()) is not None:
            with tolerating(*_UNREADABLE):
                done, total = self._read(holder)
                return int(done), int(total) if total and 0 < total < math.inf else 0
        return None

    def number(self) -> int | None:
        """Of the step under way."""
        if self.numbers is False or (reading := self.read()) is None:
            return None
        done, updates = reading[0], step_values.updates
        if not self.is_frameworks:
            before, updates_before = self._seen or (done, updates)
            if updates - updates_before > 1 or done - before not in (0, 1):
                self.numbers = False
            elif done != before:
                self.numbers = self.numbers or updates > updates_before
            if done != before or self._seen is None:
                self._seen = done, updates
        return done + 1 if self.numbers else None

    def send(self, over: bool = False) -> None:
        reading = self.read() or self._sent
        over = over or self.holder() is None
        if reading and reading[1] and (self._sent if over else reading != self._sent):
            self._sent = None if over else reading
            at_us = perf_counter_ns() // 1000
            tracer.notes.append(Count(0, at_us, self.source, *reading, over, bool(self.numbers)))


class ScriptCounters:
    """The counters that are followed, one of each source."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.due_ns = 0  # when a backward call next has to look; 0 for each call
        self._followed: dict[str, ScriptCounter] = {}
        self._send_ns = 0
        self._iterated = WeakTable[bool]()

    @guarded
    def look(self, now_ns: int) -> None:
        if sends := now_ns >= self._send_ns:
            self._send_ns = now_ns + SEND_EVERY_NS
            self._find_bar()
        followed = list(self._followed.values())
        followed = [counter for counter in followed if counter.is_frameworks] or followed
        if number := next(filter(None, [counter.number() for counter in followed]), None):
            step_values.add_now((now_ns, values.NUMBER, number))
        for counter in followed:
            if counter.source == "Lightning":
                _note_divisor(counter.holder(), now_ns)
            elif counter.is_frameworks:
                step_values.add((now_ns, values.DIVISOR, 0.0))
            if sends:
                counter.send()
        each_step = any(counter.numbers is not False for counter in followed)
        self.due_ns = 0 if each_step else self._send_ns
        tracer.own_ns += perf_counter_ns() - now_ns

    def follow(self, source: str, holder: object, read: Callable[[Any], Reading]) -> None:
        if not self._follows(source, holder):
            self.end(source)
            self._followed[source] = ScriptCounter(source, holder, read)
            self.due_ns = self._send_ns = 0

    def end(self, source: str) -> None:
        if counter := self._followed.pop(source, None):
            counter.send(over=True)

    @guarded
    def flush(self) -> None:
        for counter in list(self._followed.values()):
            counter.send()

    def _follows(self, source: str, holder: object) -> bool:
        return source in self._followed and self._followed[source].holder() is holder

    def scheduled(self, scheduler: Any, *_: Any) -> None:
        """The outermost scheduler returns last."""
        if not self._follows(SCHEDULER, scheduler):
            known = self._followed.get(SCHEDULER)
            other: Any = known.holder() if known else None
            is_anothers = other is not None and other.optimizer is not scheduler.optimizer
            if is_anothers and other.last_epoch < _total_of(other):
                return  # they take turns
            if other is None or scheduler not in vars(other).get("_schedulers", ()):
                self.follow(SCHEDULER, scheduler, _read_scheduler)
        elif scheduler.last_epoch == _total_of(scheduler):
            self._followed[SCHEDULER].send()

    def iterated(self, bar: Any, *_: Any) -> None:
        self._iterated[bar] = True

    def closed(self, bar: Any, *_: Any) -> None:
        if self._follows(TQDM, bar):
            self.end(TQDM)

    def _find_bar(self) -> None:
        """The oldest open bar is the outermost. One that never moves was only left open."""
        kind = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
        with tolerating(*_UNREADABLE, RuntimeError):
            bars = [bar for bar in list(kind._instances) if _is_open(bar)] if kind else []
            if bar := min(([bar.start_t, id(bar), bar] for bar in bars), default=None):
                self.follow(TQDM, bar[2], _read_bar)
                if bar[2] in self._iterated:  # it brings its count up to date only now and then
                    self._followed[TQDM].numbers = False


script_counters = ScriptCounters()


def _is_open(bar: Any) -> bool:
    state = vars(bar)
    is_download = state.get("unit") in ("B", "iB")
    return "start_t" in state and not is_download and 0 <= bar.n < (bar.total or 0)


def _read_bar(bar: Any) -> Reading:
    return bar.n, bar.total


def _read_scheduler(scheduler: Any) -> Reading:
    return scheduler.last_epoch, _total_of(scheduler)


def _total_of(scheduler: Any) -> int:
    """Where its schedule ends, or 0. That of a warm-up is not the run's end."""
    state = vars(scheduler)
    if parts := state.get("_schedulers"):
        last = _total_of(parts[-1])
        return last and last + (state.get("_milestones") or [0])[-1]
    if lambdas := state.get("lr_lambdas"):  # as transformers makes them
        keywords = lambdas[0].keywords if type(lambdas[0]) is partial else {}
        return int(keywords.get("num_training_steps") or 0)
    if "power" in state or state.get("end_factor", 1) < state.get("start_factor", 0):
        return int(state.get("total_iters") or 0)
    return int(state.get("total_steps") or state.get("T_max") or 0)


def _read_trainer(state: Any) -> Reading:
    return state.global_step, state.max_steps


def _read_lightning(trainer: Any) -> Reading:
    done = trainer.global_step
    if trainer.train_dataloader is None:  # asking for the total would make it
        return done, 0
    total = trainer.estimated_stepping_batches
    if not trainer.lightning_module.automatic_optimization and total != trainer.max_steps:
        # Each optimizer's step counts.
        total *= done / max(trainer.fit_loop.epoch_loop._batches_that_stepped, 1)
        total = round(min(total, trainer.max_steps if trainer.max_steps > 0 else math.inf))
    return done, total


def _note_divisor(trainer: Any, now_ns: int) -> None:
    if (divisor := getattr(trainer, "accumulate_grad_batches", 1)) > 1:
        step_values.add((now_ns, values.DIVISOR, float(divisor)))


def install(patches: Patches) -> None:
    counters = script_counters
    patches.on_removal(counters.reset)
    patches.wrap(lr_scheduler.LRScheduler, "step", _seen(counters.scheduled))
    for name in ("__init__", "step"):
        patches.wrap(lr_scheduler.SequentialLR, name, _seen(counters.scheduled))
    patches.install_after_import("tqdm.std", TQDM, _install_tqdm)
    patches.install_after_import(_CALLBACKS, "Trainer", _install_trainer)
    for module in _LIGHTNINGS:
        patches.install_after_import(module, "Lightning", partial(_install_lightning, module))


def _install_tqdm(patches: Patches) -> None:
    bar = sys.modules["tqdm.std"].tqdm
    patches.wrap(bar, "__iter__", _seen(script_counters.iterated))
    patches.wrap(bar, "close", _seen(script_counters.closed))


def _install_trainer(patches: Patches) -> None:
    def begin(handler: Any, arguments: Any, state: Any, *_: Any) -> None:
        script_counters.follow("Trainer", state, _read_trainer)

    handler = sys.modules[_CALLBACKS].CallbackHandler
    patches.wrap(handler, "on_train_begin", _seen(begin))
    patches.wrap(handler, "on_train_end", _seen(lambda *_: script_counters.end("Trainer")))


def _install_lightning(module: str, patches: Patches) -> None:
    def begin(loop: Any) -> None:
        script_counters.follow("Lightning", loop.trainer, _read_lightning)

    fit_loop = sys.modules[module]._FitLoop
    patches.wrap(fit_loop, "on_run_start", _seen(begin))
    patches.wrap(fit_loop, "on_run_end", _seen(lambda _: script_counters.end("Lightning")))


def _seen(see: Callable[..., None]) -> Callable[[Function], Function]:
    """Shows ``see`` the arguments of each call that has returned."""

    @guarded
    def show(args: tuple[Any, ...]) -> None:
        with tolerating(*_UNREADABLE):
            see(*args)

    return followed_by(lambda _result, args, _kwargs: show(args) if tracer.on else None)
