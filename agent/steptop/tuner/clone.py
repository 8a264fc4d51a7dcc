"""Makes copies of a loader with other settings, such that using them leaves the original alone."""

from __future__ import annotations

import copy
import math
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from steptop.tracer.probes.passes import start_method
from steptop.tuner.dataset_changes import may_change
from steptop.tuner.results import TrialSettings
from steptop.tuner.start_methods import out_of_reach
from steptop.tuner.worker import Instrument

_DEEPEST = 6
_MOST_PARTS = 64  # a longer collection is taken to hold data, and not objects with a state


class LimitedSampler:
    """The sampler of a copy. Its pass can be shortened while it is under way."""

    def __init__(self, order: Iterator[Any], limit: float) -> None:
        self.limit = limit
        self.issued = 0
        self._order = order

    def __iter__(self) -> Iterator[Any]:
        self.issued = 0
        while self.issued < self.limit and (index := next(self._order, self)) is not self:
            self.issued += 1
            yield index


class LoaderSpec:
    """The user's loader, of which only the attributes are read."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._orders: dict[int | None, Iterator[Any]] = {}
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.is_batched = loader.batch_sampler is not None
        self.start_method = start_method(loader)
        workers = loader.num_workers
        self.settings = TrialSettings(
            workers,
            loader.batch_size,
            bool(loader.persistent_workers and workers),
            (loader.prefetch_factor or 2) if workers else None,
            self.start_method if workers else None,
            bool(loader.pin_memory),
        )

    def holds_iterator(self) -> bool:
        """Such as a generator, which no copy can read without using it up."""
        copier = _Copier()
        copier.copy([self._loader.dataset] if self.is_stream else [self._loader.sampler])
        return copier.met_iterator

    def may_change(self) -> bool:
        return may_change(self._loader)

    def out_of_reach(self) -> str | None:
        loader = self._loader
        return out_of_reach(loader.dataset, loader.collate_fn, loader.worker_init_fn)

    def length(self, batch_size: int | None) -> int | None:
        """Batches in a pass."""
        loader = self._loader
        with suppress(TypeError, NotImplementedError):
            if not self.is_stream:
                return len(self._sampler(batch_size))  # type: ignore[arg-type]
            batches = len(loader.dataset) / (batch_size or 1)  # type: ignore[arg-type]
            return math.floor(batches) if loader.drop_last else math.ceil(batches)
        return None

    def samples(self, batch_size: int | None) -> int | None:
        """Samples in a pass, if the loader says."""
        loader, length = self._loader, self.length(batch_size)
        if batch_size is None or length is None:
            return None
        source: Any = loader.dataset if self.is_stream else loader.sampler
        return min(len(source), length * batch_size)

    def copy(
        self, settings: TrialSettings, timeout_s: float = 0
    ) -> tuple[DataLoader[Any], LimitedSampler]:
        """Its workers are always persistent, and its batches from workers are ``Timed``."""
        loader, size, workers = self._loader, settings.batch_size, settings.num_workers
        dataset, collate = loader.dataset, loader.collate_fn
        if not workers:
            dataset, collate = _Copier().copy((dataset, collate))
        if settings.multiprocessing_context == "forkserver" != self.start_method:
            # By default the server imports the script, and may then fork with a device set up.
            torch.multiprocessing.set_forkserver_preload(["torch"])
        made = DataLoader(
            dataset,
            batch_size=size or (1 if self.is_batched else None),
            drop_last=bool(size and loader.drop_last),
            collate_fn=collate,
            num_workers=workers,
            persistent_workers=workers > 0,
            prefetch_factor=settings.prefetch_factor,
            multiprocessing_context=settings.multiprocessing_context,
            pin_memory=settings.pin_memory,
            worker_init_fn=Instrument(loader.worker_init_fn),
            timeout=timeout_s if workers else 0,
            generator=torch.Generator(loader.generator.device if loader.generator else "cpu"),
        )
        # Each trial goes on where the last one stopped, so none finds its files freshly cached.
        if size not in self._orders:
            self._orders[size] = self._order(size)
        feed = LimitedSampler(self._orders[size], self.length(size) or math.inf)
        vars(made)["batch_sampler" if self.is_batched else "sampler"] = feed
        vars(made)["in_order"] = getattr(loader, "in_order", True)
        return made, feed

    def _sampler(self, batch_size: int | None) -> Iterable[Any]:
        loader = self._loader
        if batch_size is not None and batch_size != loader.batch_size:
            return BatchSampler(loader.sampler, batch_size, loader.drop_last)
        return loader.sampler if loader.batch_sampler is None else loader.batch_sampler

    def _order(self, batch_size: int | None) -> Iterator[Any]:
        if self.is_stream:
            return repeat([None] * batch_size if batch_size else None)
        return _endless(_Copier().copy(self._sampler(batch_size)))


def _endless(sampler: Iterable[Any]) -> Iterator[Any]:
    empty = False
    while not empty:
        empty = True
        for index in sampler:
            empty = False
            yield index


class _Copier:
    """Copies counters, caches and random generators, and shares the data, which can be huge."""

    def __init__(self) -> None:
        self.met_iterator = False
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int = _DEEPEST) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value
            with suppress(Exception):  # what refuses to be copied is shared
                self._copies[id(value)] = self._copy(value, depth - 1) if depth else value
        return self._copies[id(value)]

    def _copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if isinstance(value, random.Random) or kind.__module__.startswith("numpy.random"):
            return copy.deepcopy(value)
        if kind is dict and len(value) <= _MOST_PARTS:
            return {key: self.copy(part, depth) for key, part in value.items()}
        if kind in (list, tuple) and len(value) <= _MOST_PARTS:
            return kind(self.copy(part, depth) for part in value)
        if isinstance(value, dict | list | set | deque):
            return copy.copy(value)
        if not hasattr(value, "__dict__"):
            self.met_iterator |= isinstance(value, Iterator)
            return value
        # A copy's finalizer would close the files that it shares with the original.
        if hasattr(kind, "__del__") or hasattr(kind, "__array__") or isinstance(value, ModuleType):
            return value
        twin = copy.copy(value)
        if twin is not value:
            self._copies[id(value)] = twin
            vars(twin).update({name: self.copy(part, depth) for name, part in vars(twin).items()})
        return twin
