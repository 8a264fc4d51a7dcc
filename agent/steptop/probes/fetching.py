"""Times the making of one batch: its samples and their collation."""

from __future__ import annotations

from collections.abc import MutableSequence
from time import perf_counter_ns, thread_time_ns
from typing import Any

from torch.utils.data import Subset

from steptop.probes.patches import hide_own_frame
from steptop.wire import counters
from steptop.wire.entries import Fetch

STANDS_OUT = 5  # times the mean of the batch's other samples
SLOW_SAMPLE_NS = 10_000_000


class FetchTimer:
    """Stands in for a fetcher's dataset and collate function during one call, and no longer.

    So the script's own objects are never replaced where it could see them.
    """

    def __init__(self, header: MutableSequence[int] | Any = None) -> None:
        self._header = [0] * counters.HEADER if header is None else header
        self._dataset: Any = None
        self._collate: Any = None
        self._batched = False
        self._began_ns = self._cpu_ns = self._collate_ns = self._slowest_ns = 0
        self._usual_ns = self._samples = self._timed = 0
        self._slowest_index: int | None = None

    def attach(self, fetcher: Any) -> None:
        self._dataset, self._collate = fetcher.dataset, fetcher.collate_fn
        self._batched = fetcher.auto_collation
        self._collate_ns = self._slowest_ns = self._samples = self._timed = 0
        self._slowest_index = None
        fetcher.collate_fn = self._timed_collate
        if not hasattr(fetcher, "dataset_iter") and not (self._batched and self._fetches_whole()):
            fetcher.dataset = self
        self._cpu_ns, self._began_ns = thread_time_ns(), perf_counter_ns()
        self._header[counters.SINCE_NS] = self._began_ns
        self._header[counters.INDEX] = counters.NO_INDEX
        self._header[counters.ACTIVITY] = counters.FETCHING

    def detach(self, fetcher: Any) -> Fetch:
        now_ns, cpu_ns = perf_counter_ns(), thread_time_ns() - self._cpu_ns
        fetcher.dataset, fetcher.collate_fn = self._dataset, self._collate
        self._dataset = self._collate = None
        self._header[counters.SINCE_NS] = now_ns
        self._header[counters.INDEX] = counters.NO_INDEX
        self._header[counters.ACTIVITY] = counters.IDLE
        wall_ns = now_ns - self._began_ns
        if self._timed > 1:
            usual_ns = (wall_ns - self._collate_ns - self._slowest_ns) // (self._timed - 1)
        else:  # a batch of one is held against those before it
            usual_ns = self._usual_ns or self._slowest_ns
            self._usual_ns = (3 * usual_ns + min(self._slowest_ns, 2 * usual_ns)) // 4
        stands_out = self._slowest_ns > max(STANDS_OUT * usual_ns, SLOW_SAMPLE_NS)
        return Fetch(
            self._began_ns // 1000,
            wall_ns // 1000,
            min(cpu_ns, wall_ns) // 1000,
            self._collate_ns // 1000,
            self._slowest_ns // 1000,
            self._slowest_index if stands_out else None,
            self._samples,
        )

    def __getitem__(self, index: Any) -> Any:
        number = index if type(index) is int and 0 <= index < 1 << 62 else None
        self._header[counters.INDEX] = counters.NO_INDEX if number is None else number
        began_ns = perf_counter_ns()
        try:
            sample = self._dataset[index]
        except BaseException as error:
            hide_own_frame(error)
            raise
        took_ns = perf_counter_ns() - began_ns
        self._timed += 1
        if took_ns > self._slowest_ns:
            self._slowest_ns, self._slowest_index = took_ns, number
        return sample

    def _timed_collate(self, samples: Any) -> Any:
        self._samples = len(samples) if self._batched and type(samples) is list else 1
        self._header[counters.INDEX] = counters.NO_INDEX
        self._header[counters.ACTIVITY] = counters.COLLATING
        began_ns = perf_counter_ns()
        try:
            return self._collate(samples)
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            self._collate_ns = perf_counter_ns() - began_ns

    def _fetches_whole(self) -> bool:
        """Whether it has ``__getitems__``. That of a plain Subset only takes samples one by one."""
        dataset = self._dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        dynamic = hasattr(type(dataset), "__getattr__")
        return dynamic or getattr(dataset, "__getitems__", None) is not None
