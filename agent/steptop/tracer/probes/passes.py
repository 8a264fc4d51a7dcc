"""Describes each iteration over a loader, and decides which loop it belongs to."""

from __future__ import annotations

import itertools
import linecache
import multiprocessing
import re
import sys
import weakref
from collections.abc import Callable
from functools import partial
from inspect import CO_GENERATOR
from time import perf_counter_ns
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.utils import data

from steptop.protocol.entries import Loader
from steptop.protocol.messages import PassNote
from steptop.protocol.source_lines import is_library
from steptop.system.weak import WeakTable
from steptop.tracer.core import tracer
from steptop.tracer.probes import trials

DATASETS_AT_ONE_PLACE = 256  # alive at once
_BY_HAND = re.compile(r"\biter\(|__iter__\(")
_ONE_BATCH = re.compile(r"\bnext\(\s*iter\(")


class Passes:
    def __init__(self) -> None:
        self._next_pass, self._next_loop = itertools.count(1), itertools.count(1)
        self._loops: dict[tuple[object, ...], list[tuple[Callable[[], object], int, int]]] = {}
        self._used = WeakTable[bool]()
        self._by_hand: dict[int, tuple[bool, bool]] = {}  # by site: at all, and for one batch

    def begin(self, loader: Any) -> PassNote:
        reused, self._used[loader] = loader in self._used, True
        note = self._note(loader.dataset, type(loader.sampler), _settings(loader))
        note.reused = reused
        return note

    def join(self, iterator: Any) -> PassNote:
        """For an iterator that was made before the watch began, or in some other way."""
        settings = Loader(
            iterator._num_workers,
            getattr(iterator._index_sampler, "batch_size", None),
            iterator._persistent_workers,
            getattr(iterator, "_prefetch_factor", None),
            bool(iterator._pin_memory),
            iterable=isinstance(iterator._dataset, data.IterableDataset),
            own_collate=_is_users(iterator._collate_fn),
        )
        return self._note(iterator._dataset, None, settings)

    def _note(self, dataset: object, sampler: type | None, settings: Loader) -> PassNote:
        frame = tracer.sites.users_frame(sys._getframe(1))
        site, by_hand = tracer.sites.of(frame), False
        place: object = site
        grad_mode: bool | None = torch.is_grad_enabled()
        if frame is not None:
            if site not in self._by_hand:
                line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
                self._by_hand[site] = bool(_BY_HAND.search(line)), bool(_ONE_BATCH.search(line))
            by_hand, one_batch = self._by_hand[site]
            if by_hand and not one_batch:  # it is often made again in an `except`
                place = (frame.f_code.co_filename, frame.f_code.co_name)
            if place != site or frame.f_code.co_flags & CO_GENERATOR:
                grad_mode = None  # it starts again for whoever happens to want the next batch
        # Under a framework every loop starts from one line, and two may share their dataset.
        key = (place, type(dataset).__qualname__, sampler, grad_mode)
        loop, site = self._loop((*key, trials.present()), dataset, site)
        name = type(dataset).__name__
        return PassNote(
            next(self._next_pass), perf_counter_ns(), loop, site, name, settings, by_hand=by_hand
        )

    def _loop(self, key: tuple[object, ...], dataset: Any, site: int) -> tuple[int, int]:
        """A dataset that is made anew for each epoch takes the place of the one that has gone."""
        known = self._loops.setdefault(key, [])
        reference: Callable[[], object]
        is_array = hasattr(type(dataset), "__array_interface__")  # one that we refer to cannot grow
        if type(dataset).__weakrefoffset__ and not is_array:
            reference, token = weakref.ref(dataset), dataset
        else:  # a list, say, is known by its length
            plain = type(dataset) in (list, tuple, range) or type(dataset).__module__ == "numpy"
            token = len(dataset) if plain else 0
            reference = lambda: token  # noqa: E731
        for other, loop, first_site in known:
            if other() is token or (type(other()) is type(token) is int and other() == token):
                return loop, first_site
        for place, (other, loop, first_site) in enumerate(known):
            if other() is None:
                known[place] = (reference, loop, first_site)
                return loop, first_site
        if len(known) == DATASETS_AT_ONE_PLACE:
            tracer.tell(
                f"One line reads more than {DATASETS_AT_ONE_PLACE} datasets: "
                "the further ones are counted as one loop."
            )
            known.append((object, next(self._next_loop), site))
        if len(known) > DATASETS_AT_ONE_PLACE:
            return known[-1][1:]
        known.append((reference, next(self._next_loop), site))
        return known[-1][1:]


def start_method(loader: Any) -> str:
    """How the loader starts its workers, or would."""
    chosen = loader.multiprocessing_context or multiprocessing
    method = chosen.get_start_method(allow_none=True)  # without it, the choice would be fixed
    return str(method or multiprocessing.get_all_start_methods()[0])


def _settings(loader: Any) -> Loader:
    method = start_method(loader) if loader.num_workers else None
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "__dict__", {}).get(
        "batch_size"
    )
    return Loader(
        int(loader.num_workers),
        batch_size if type(batch_size) is int else None,
        bool(loader.persistent_workers),
        None if loader.prefetch_factor is None else int(loader.prefetch_factor),
        bool(loader.pin_memory),
        method,
        bool(getattr(loader, "in_order", True)),
        isinstance(loader.dataset, data.IterableDataset),
        _is_users(loader.collate_fn),
    )


def _is_users(function: Any) -> bool:
    if isinstance(function, partial):
        function = function.func
    if not isinstance(function, FunctionType | MethodType):
        function = type(function).__call__
    code = getattr(function, "__code__", None)
    return code is not None and not is_library(code.co_filename, tracer.sites.libraries)
