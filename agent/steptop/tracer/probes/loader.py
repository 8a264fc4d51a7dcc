"""A DataLoader's start, its batches and its teardown."""

from __future__ import annotations

import sys
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from torch.utils.data import IterableDataset, dataloader

from steptop.protocol import marks
from steptop.protocol.entries import WorkersJoined
from steptop.protocol.marks import BITS, EXHAUSTED, FETCHED
from steptop.protocol.messages import PassNote, WorkerNote
from steptop.system.weak import WeakTable
from steptop.tracer.core import guarded, tracer
from steptop.tracer.probes import contents, lengths
from steptop.tracer.probes.dynamo import is_compiling
from steptop.tracer.probes.iterators import Iterators, IteratorState
from steptop.tracer.probes.passes import Passes
from steptop.tracer.probes.patches import Function, Patches, hide_own_frame
from steptop.tracer.probes.workers import Plan, context

_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"
_END_START = marks.word(marks.END, marks.START)
_END_FETCH = marks.word(marks.END, marks.FETCH)
_END_TEARDOWN = marks.word(marks.END, marks.TEARDOWN)
_ONE_SAMPLE = 1 << BITS  # a shift and a mask would show in a tiny step
_stamp = tracer.marks.extend


class Loaders:
    """The probe of DataLoaders."""

    def __init__(self) -> None:
        self.iterators = Iterators()
        self._passes = Passes()
        self._early = WeakTable[list[tuple[int, int]]]()

    def install(self, patches: Patches) -> None:
        with_workers = dataloader._MultiProcessingDataLoaderIter
        patches.wrap(dataloader._SingleProcessDataLoaderIter, "__init__", self._timed_start)
        patches.wrap(with_workers, "__init__", self._timed_start)
        patches.wrap(with_workers, "_reset", self._timed_start)  # of persistent workers
        patches.wrap(dataloader._BaseDataLoaderIter, "__next__", self._timed_fetch)
        patches.install_after_import(_STATEFUL, "torchdata", self._install_stateful)
        patches.on_removal(self.iterators.clear)

    def install_teardown(self, patches: Patches) -> None:
        iterator = dataloader._MultiProcessingDataLoaderIter
        patches.wrap(iterator, "_shutdown_workers", self._timed_teardown)

    def _install_stateful(self, patches: Patches) -> None:
        module = sys.modules[_STATEFUL]
        patches.wrap(module.StatefulDataLoader, "__iter__", self._timed_start)
        patches.wrap(module.StatefulDataLoader, "_get_iterator", self._noting_workers)
        iterator = module._StatefulMultiProcessingDataLoaderIter
        patches.wrap(iterator, "_shutdown_workers", self._timed_teardown)

    def _noting_workers(self, original: Function) -> Function:
        """``state_dict()`` starts the workers of a stateful loader, for its next pass."""

        def wrapper(loader: Any) -> Any:
            started: list[tuple[int, int]] = []
            try:
                if tracer.on and not context.starting:
                    stream = isinstance(loader.dataset, IterableDataset)
                    plan = Plan(digests=contents.may_repeat(stream, loader.num_workers))
                    context.started, context.plan = started, plan
                iterator = original(loader)
            except BaseException as error:
                hide_own_frame(error)
                raise
            finally:
                context.started = None
            if started:
                self._early[iterator] = started
            return iterator

        return wrapper

    def _timed_start(self, original: Function) -> Function:
        """For a method of an iterator that is given the loader, or for a loader's ``__iter__``."""

        def wrapper(owner: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(owner, *args, **kwargs)
            note, own, outermost = None, False, not context.starting
            try:
                if tracer.on and outermost:
                    loader = args[0] if args else kwargs.get("loader", owner)
                    note, own = self._begin_pass(loader) or (None, False)
                    if own:  # only here, where an interrupt cannot leave it set
                        tracer.in_phase = True
                result = original(owner, *args, **kwargs)
                if note:
                    self._follow(owner if result is None else result, note)
                return result
            except BaseException as error:
                hide_own_frame(error)
                raise
            finally:
                if outermost and context.starting:
                    context.starting, self.iterators.starting = 0, None
                if own:
                    tracer.in_phase = False
                    tracer.mark(_END_START)

        return wrapper

    @guarded
    def _begin_pass(self, loader: Any) -> tuple[PassNote, bool] | None:
        if not isinstance(loader, dataloader.DataLoader):
            return None
        own = tracer.is_training_thread()
        if not tracer.on or (own and tracer.in_phase) or not tracer.wake():
            return None  # busy: a dataset or a model reads a loader of its own
        note = self._passes.begin(loader)
        earlier = self.iterators.by_id.get(id(vars(loader).get("_iterator")))
        if earlier and loader.persistent_workers:
            note.workers_of = earlier.first_id
        tracer.notes.append(note)
        context.starting, context.plan = note.id, self.iterators.plan(note)
        if own:
            tracer.mark(marks.word(marks.START, note.id))
        return note, own

    @guarded
    def _follow(self, iterator: Any, note: PassNote) -> None:
        if isinstance(iterator, dataloader._BaseDataLoaderIter):
            note.length = lengths.of(iterator)
            self.iterators.follow(iterator, note, context.plan.digests)
            for worker, pid in self._early.pop(iterator) or ():
                tracer.notes.append(WorkerNote(note.id, worker, pid))

    def _timed_fetch(self, original: Function) -> Function:
        iterators, readings = self.iterators, self.iterators.by_id

        def wrapper(iterator: Any) -> Any:
            if is_compiling():
                return original(iterator)
            reading, fetcher, end = None, None, _END_FETCH
            own = get_ident() == tracer.training_thread
            try:
                if tracer.in_phase if own else not tracer.on:
                    return original(iterator)
                if not (reading := readings.get(id(iterator))):
                    if not (reading := self._join(iterator)):
                        return original(iterator)
                    own = get_ident() == tracer.training_thread
                iterators.latest, now_ns = reading, perf_counter_ns()
                if own:
                    tracer.in_phase = True
                    word = reading.word
                    if tracer.plain_thread:
                        _stamp((now_ns, word))
                    else:
                        tracer.mark(word)
                if reading.timer:
                    if now_ns - reading.fetched_ns > reading.worth_timing_ns:
                        fetcher = reading.attach_timer(iterator, now_ns)
                    reading.fetched_ns = now_ns
                else:
                    reading.state = iterator.__dict__
                batch = original(iterator)
                size = (taken := reading.taken).add(iterator, batch)
                if taken.count >= reading.look_at:
                    reading.look(iterator, batch, size)
                end = FETCHED + size * _ONE_SAMPLE
                return batch
            except BaseException as error:
                if isinstance(error, StopIteration):
                    end = EXHAUSTED
                    if reading:
                        reading.taken.run_out()
                elif reading:
                    reading.report_deaths(iterator)
                hide_own_frame(error)
                raise
            finally:
                if reading:
                    if fetcher:
                        reading.detach_timer(fetcher, end & marks.CODE == FETCHED)
                    elif reading.state:
                        reading.let_go()
                    if own:
                        tracer.in_phase = False
                        if tracer.plain_thread:
                            _stamp((perf_counter_ns(), end))
                        else:
                            tracer.mark(end)
                    else:
                        _hand_over(reading, end)

        return wrapper

    @guarded
    def _join(self, iterator: Any) -> IteratorState | None:
        tracer.is_training_thread()
        if not tracer.on or not tracer.wake() or context.starting:
            return None
        note = self._passes.join(iterator)
        tracer.notes.append(note)
        return self.iterators.follow(iterator, note)

    def _timed_teardown(self, original: Function) -> Function:
        def wrapper(iterator: Any) -> None:
            # At the interpreter's exit this module's names may be gone, so `self` comes first.
            reading = self.iterators.with_workers.pop(id(iterator), None)
            if reading is None or not tracer.on or getattr(iterator, "_shutdown", True):
                original(iterator)
                return
            own = get_ident() == tracer.training_thread
            terminated: set[int] = set()
            try:
                context.terminated = terminated
                if own:
                    tracer.mark(marks.word(marks.TEARDOWN, reading.id))
                original(iterator)
            except BaseException as error:
                hide_own_frame(error)
                raise
            finally:
                context.terminated = None
                tracer.notes.append(WorkersJoined(0, reading.id, len(terminated)))
                reading.report_deaths(iterator, terminated)
                if own:
                    tracer.mark(_END_TEARDOWN)

        return wrapper


def _hand_over(reading: IteratorState, end: int) -> None:
    """A thread that fetches ahead: its time is not the loop's, but its batches are."""
    if end == EXHAUSTED:
        tracer.stamp(marks.word(marks.RAN_OUT, reading.id))
    elif end & marks.CODE == FETCHED:
        size = min(end >> BITS, (1 << marks.SIZE_BITS) - 1)
        tracer.stamp(marks.word(marks.HANDED, reading.id << marks.SIZE_BITS | size))
