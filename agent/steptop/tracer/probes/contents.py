"""What a batch holds: its tensors, its tokens, and digests of its samples.

Values are copied out of the CPU's memory. An operator would show in the script's profile or
dispatch mode, ``numpy()`` would forbid resizing the tensor, and a device would have to be awaited.
"""

from __future__ import annotations

import ctypes
import sys
import zlib
from array import array
from itertools import islice
from time import perf_counter_ns, thread_time_ns
from typing import Any

import torch
from torch import Tensor

from steptop.protocol.entries import BatchContents, SampleDigests, TensorInfo
from steptop.tracer.closer_look import closer_looks
from steptop.tracer.core import tolerating, tracer
from steptop.tracer.probes.batches import RecentBatches, leaves, named_leaves

MAX_TENSORS = 24  # that are listed
MAX_LEAVES = 4096
MAX_NAME = 60
MAX_POSITIONS = 1 << 20  # that are read of one tensor
SHORTEST_SEQUENCE = 8
FEWEST_IDS = 16  # different ones, without which integers are more likely labels or flags
DIGESTED_BYTES = 16_384  # from the middle of each value
DIGESTS = 1024
DIGESTS_NS = 50_000_000

# The rest after a look, as a multiple of its cost. Tokens vary, so at first they get more looks.
REST, EARLY_REST = 1500, 100
EARLY_LOOKS_NS = 40_000_000

_ID_TYPES = {torch.int64: "q", torch.int32: "i"}


class BatchLooks:
    """Spaces out the looks at one loop's batches: by count, since time would favour long ones."""

    def __init__(self) -> None:
        self.batches = self.due = 0
        self._began_ns = self._spent_ns = 0

    def take(self, batch: object, pass_id: int, samples: int, recent: RecentBatches) -> None:
        now_ns, cpu_ns, has_tokens = perf_counter_ns(), thread_time_ns(), False
        with tolerating(Exception):  # a tensor of a kind that cannot be read
            contents = describe(batch, pass_id, samples)
            contents.given_whole = int(recent.given_whole)
            contents.data_parallel = int(recent.data_parallel)
            tracer.notes.append(contents)
            has_tokens = bool(contents.certain)
            if any(tensor.device != "cpu" for tensor in contents.tensors):
                tracer.devices.saw_batch_on_device()
        took_ns = thread_time_ns() - cpu_ns
        closer_looks.charge(took_ns)
        self._spent_ns += took_ns
        self._began_ns = self._began_ns or now_ns
        rest = EARLY_REST if has_tokens and self._spent_ns < EARLY_LOOKS_NS else REST
        each_ns = (now_ns - self._began_ns) // max(self.batches - 1, 1)
        self.due = self.batches + (
            min(rest * took_ns // each_ns, 4 * self.batches) if each_ns else 1
        )


def describe(batch: object, pass_id: int, samples: int) -> BatchContents:
    with torch._C.DisableTorchFunction():
        found = islice(named_leaves(batch, MAX_LEAVES), MAX_LEAVES)
        tensors = {name: leaf for name, leaf in found if _is_dense(leaf)}
        contents = BatchContents(0, pass_id, 1, samples, count=len(tensors))
        contents.tensors = [
            TensorInfo(name[-MAX_NAME:], [*one.shape], str(one.dtype)[6:], str(one.device))
            for name, one in islice(tensors.items(), MAX_TENSORS)
        ]
        _count_tokens(tensors, contents)
    return contents


def _is_dense(leaf: Any) -> bool:
    return issubclass(type(leaf), Tensor) and not leaf.is_nested and leaf.layout == torch.strided


def _count_tokens(tensors: dict[str, Tensor], contents: BatchContents) -> None:
    """By its attention masks, or else by the run of one id with which its sequences end."""
    matrices = {name: one for name, one in tensors.items() if one.ndim > 1 and one.numel()}
    masks = [
        one
        for name, one in matrices.items()
        if name.endswith("attention_mask")
        and (one.ndim == 2 or one.shape[-2] != one.shape[-1])  # not one of pairs of positions
    ]
    for mask in masks:
        if lengths := _unmasked_lengths(mask):
            _add(contents, lengths, mask.shape[-1], certain=True)
    ids = {name: one for name, one in matrices.items() if one.ndim == 2 and one.dtype in _ID_TYPES}
    if masks or not ids:
        return
    name = next((name for name in ids if name.endswith("input_ids")), next(iter(ids)))
    if raw := _rows(ids[name]):
        values, width = array(_ID_TYPES[ids[name].dtype], raw), ids[name].shape[1]
        rows = [values[at : at + width] for at in range(0, len(values), width)]
        if width == contents.samples != len(rows):  # time first
            rows = [values[at::width] for at in range(width)]
        unpadded = _unpadded_lengths(rows) if len(set(values[:4096])) >= FEWEST_IDS else None
        certain = bool(unpadded) or name.endswith("input_ids")
        _add(contents, unpadded or [len(row) for row in rows], len(rows[0]), certain)


def _add(contents: BatchContents, lengths: list[int], width: int, certain: bool) -> None:
    contents.counted_samples = contents.samples
    contents.certain = int(certain)
    contents.tokens += sum(lengths)
    contents.positions += width * len(lengths)
    contents.needed += max(lengths) * len(lengths)


def _unmasked_lengths(mask: Tensor) -> list[int]:
    size, width = mask.element_size(), mask.shape[-1]
    high = mask.is_floating_point() == (sys.byteorder == "little")
    flags = _rows(mask)[size - 1 if high else 0 :: size]  # one byte of each tells 0 from 1
    if mask.is_floating_point() and max(flags, default=0) >= 0x80:
        return []  # negative, so it is added to the scores, and 0 stands for a token
    return [width - flags.count(0, at, at + width) for at in range(0, len(flags), width)]


def _unpadded_lengths(rows: list[array[int]]) -> list[int] | None:
    """None unless one id ends many rows, or begins them, and appears nowhere else."""
    width = len(rows[0])
    for ordered in (rows, [row[::-1] for row in rows]) if width >= SHORTEST_SEQUENCE else ():
        ends = [row[-1] for row in ordered if row[-1] == row[-2]]
        if not ends or 4 * ends.count(pad := max(set(ends), key=ends.count)) < len(rows):
            continue
        lengths = [width - row.count(pad) for row in ordered]
        if not any(pad in row[:length] for row, length in zip(ordered, lengths, strict=True)):
            return lengths
    return None


def _rows(tensor: Tensor) -> bytes:
    """Its values, row after row. Empty where they cannot be read, or are too many."""
    if not _is_readable(tensor) or tensor.numel() > MAX_POSITIONS:
        return b""
    size = tensor.element_size()
    if tensor.is_contiguous():
        return ctypes.string_at(tensor.data_ptr(), tensor.numel() * size)
    if tensor.ndim != 2 or tensor.stride(1) != 1:
        return b""
    (rows, width), first, apart = tensor.shape, tensor.data_ptr(), tensor.stride(0) * size
    return b"".join(ctypes.string_at(first + row * apart, width * size) for row in range(rows))


def _is_readable(tensor: Tensor) -> bool:
    """A subclass that handles operators by itself may have no memory, nor may a resized storage."""
    own = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not (own and tensor.is_cpu and tensor.numel() and torch._C._has_storage(tensor)):
        return False
    last = sum((n - 1) * apart for n, apart in zip(tensor.shape, tensor.stride(), strict=True))
    extent = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
    return tensor.data_ptr() != 0 and extent <= tensor.untyped_storage().nbytes()


def may_repeat(iterable: bool, workers: int) -> bool:
    """Whether workers or ranks could give the same samples."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (iterable and workers > 1) or (distributed and torch.distributed.get_world_size() > 1)


class Digests:
    """Those of the first samples that one process makes, until they are sent."""

    def __init__(self) -> None:
        self.wanted = DIGESTS
        self._new: list[int] = []
        self._spent_ns = 0

    def add(self, samples: list[Any]) -> None:
        began_ns = thread_time_ns()
        for sample in samples[: self.wanted]:
            self.wanted -= 1
            with tolerating(Exception):
                self._new.append(digest(sample))
            if self._spent_ns + thread_time_ns() - began_ns > DIGESTS_NS:
                self.wanted = 0
                break
        self._spent_ns += thread_time_ns() - began_ns

    def send(self, pass_id: int, worker: int) -> None:
        if new := self._new[:]:
            del self._new[: len(new)]
            tracer.notes.append(SampleDigests(0, pass_id, worker, new))


def digest(sample: object) -> int:
    """The same for equal samples, in any process. Objects of other kinds do not count."""
    total, numpy = 0, sys.modules.get("numpy")
    with torch._C.DisableTorchFunction():
        for leaf in islice(leaves(sample), MAX_LEAVES):
            kind, raw = type(leaf), b""
            if kind is int or kind is float:
                raw = leaf.hex().encode() if kind is float else hex(leaf).encode()
            elif kind is bytes or kind is str:
                raw = leaf[_middle(len(leaf))]
                raw = raw if kind is bytes else ascii(raw).encode()
            elif numpy and kind is numpy.ndarray and not leaf.dtype.hasobject:
                raw = leaf.flat[_middle(leaf.size, leaf.itemsize or 1)].tobytes()
            elif _is_dense(leaf) and _is_readable(leaf) and leaf.is_contiguous():
                span = _middle(leaf.numel() * leaf.element_size())
                raw = ctypes.string_at(leaf.data_ptr() + span.start, span.stop - span.start)
            total = zlib.crc32(raw, total)
    return total


def _middle(count: int, size: int = 1) -> slice:
    wanted = min(count, DIGESTED_BYTES // size)
    return slice((count - wanted) // 2, (count + wanted) // 2)
