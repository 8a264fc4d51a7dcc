"""The shape and the indices of a batch, read without running any of the script's own methods."""

from __future__ import annotations

from collections import Counter, UserDict, deque
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import dataloader

from steptop.protocol import marks
from steptop.protocol.messages import IndicesNote, SingleSamples
from steptop.system.weak import WeakTable
from steptop.tracer.core import guarded, tracer
from steptop.tracer.probes.patches import Function, Patches, hide_own_frame

DEEPEST = 4
WIDEST = 64
LARGEST = (1 << marks.SIZE_BITS) - 1
MOST_AHEAD = 2  # batches that a framework fetches before it uses the first
_OPENING, _SEQUENCES = MOST_AHEAD + 2, (list, tuple)
KEPT, MOST_KEPT = 16, 1024  # batches of a pass
KEPT_INDICES, UNKNOWN_SIZE = 50_000, 256

Shape = tuple[int, ...]

# For each loader iterator: the indices of each batch under way, by the batch's number.
_asked = WeakTable[dict[int, list[int] | int]]()


class HeldBatch(NamedTuple):
    """What is remembered of a batch: nothing of the script's own."""

    shape: Shape  # of its first tensor; empty without one
    indices: list[int] | None


class RecentBatches:
    """The latest batches of one pass."""

    def __init__(self, pass_id: int = 0, size: int | None = None, stream: bool = False) -> None:
        # A loss on a device is read many steps after its batch.
        kept = min(max(KEPT_INDICES // (size or UNKNOWN_SIZE), KEPT), MOST_KEPT)
        self.batches: deque[tuple[Shape, list[int] | int]] = deque(maxlen=kept)
        self.pass_id, self.is_unbatched = pass_id, stream and size is None
        _recent.append(self)
        self.count = self._usual_size = 0
        self._usual: tuple[Shape, int] = ((), 0)  # the latest that had no indices
        self._asked: dict[int, list[int] | int] | None = None
        self.ahead = 0  # those of them that the loop has not come to yet
        self.given_whole = self.data_parallel = False  # by the latest look at a model's call

    def add(self, iterator: Any, batch: Any) -> int:
        """Returns the batch's size, or 0.

        The sampler's count holds whatever shape collation gives it: an object, a graph, time first.
        """
        global _latest
        self.count = count = self.count + 1
        if count <= _OPENING:
            self._asked = _asked.get(iterator)
            self._learn_ahead()
        _latest = self
        first = batch[0] if type(batch) in _SEQUENCES and batch else batch
        shape: Shape
        if type(first) is not Tensor or first.is_nested or not (shape := first.shape):
            shape = _guarded_shape(batch) or ()
        if self._asked and (indices := self._asked.pop(vars(iterator).get("_rcvd_idx", 1) - 1, 0)):
            self.batches.append((shape, indices))
            return indices if isinstance(indices, int) else len(indices)
        if shape != self._usual[0]:  # keeping a new one for each batch shows in a tiny step
            self._usual, self._usual_size = (shape, 0), min(shape[0], LARGEST) if shape else 0
        self.batches.append(self._usual)
        return self._usual_size

    def _learn_ahead(self) -> None:
        """From the fetches that open a pass with nothing between them. Many of those are skips."""
        before = tracer.marks[-3:-2]  # the mark before this fetch's own
        if before and before[0] & marks.CODE == marks.FETCHED and self.ahead == self.count - 2:
            self.ahead = self.count - 1 if self.count <= MOST_AHEAD + 1 else 0

    def run_out(self) -> None:
        self.ahead = max(self.ahead - 1, 0)


_recent: deque[RecentBatches] = deque(maxlen=4)
_latest = RecentBatches()


def note_indices() -> None:
    """Sends those of the latest batches of the latest passes."""
    for taken in dict.fromkeys([*_recent, _latest]):
        known = [
            None if isinstance(indices, int) else indices for _, indices in list(taken.batches)
        ]
        if set(map(type, chain.from_iterable(filter(None, known)))) == {int}:
            tracer.notes.append(IndicesNote(taken.pass_id, taken.count - len(known) + 1, known))


def in_hand() -> HeldBatch | None:
    """The batch that the loop works on, of the loader that was read last."""
    if len(_latest.batches) <= _latest.ahead:
        return None
    shape, indices = _latest.batches[-1 - _latest.ahead]
    return HeldBatch(tuple(shape), None if isinstance(indices, int) else indices)


def usual_shape() -> Shape | None:
    """The commonest among the batches just before that one, or the middle one if all differ."""
    earlier = [tuple(shape) for shape, _ in list(_latest.batches)[-KEPT:]][: -1 - _latest.ahead]
    if not earlier:
        return None
    shape, count = Counter(earlier).most_common(1)[0]
    return shape if count > 1 else sorted(earlier)[len(earlier) // 2]


def note_input(model: torch.nn.Module, args: tuple[object, ...], is_first: bool) -> None:
    """Now and then, for the outermost call of a module that has weights."""
    _latest.data_parallel |= issubclass(type(model), torch.nn.parallel.DistributedDataParallel)
    if held := in_hand():
        given = first_shape(args)
        _latest.given_whole = bool(held.shape) and given == held.shape
        if _latest.is_unbatched and _is_made_of(given, held.shape, _latest.count, is_first):
            tracer.notes.append(SingleSamples(_latest.pass_id))


def _is_made_of(batch: Shape, item: Shape, items: int, is_first: bool) -> bool:
    """Whether it is several such items stacked or, as the model's first, has a row for each."""
    if not batch or batch == item or not 1 < batch[0] <= items:
        return False
    return batch[1:] == item or (is_first and batch[0] == items)


def install(patches: Patches) -> None:
    patches.wrap(dataloader._BaseDataLoaderIter, "_next_index", _counted)
    patches.on_removal(_forget)


def _forget() -> None:
    _asked.clear()
    _recent.clear()
    _latest.batches.clear()


def _counted(original: Function) -> Function:
    def timed_call(iterator: Any) -> Any:
        try:
            indices = original(iterator)
        except BaseException as error:
            hide_own_frame(error)
            raise
        if type(indices) is not list:
            return indices
        state = iterator.__dict__
        # A stream has no indices, and batches out of order cannot be matched with theirs.
        if state.get("_dataset_kind") == 0 and state.get("_in_order", 1):
            plain = indices and type(indices[0]) is int  # other keys are not ours to keep alive
            asked = _asked.get(iterator)
            if asked is None:
                asked = _asked[iterator] = {}
            asked[state.get("_send_idx", 0)] = indices[:] if plain else len(indices)
        return indices

    return timed_call


def first_shape(batch: Any, depth: int = DEEPEST) -> Shape:
    """That of its first tensor with a dimension."""
    kind = type(batch)
    if kind is Tensor:
        return () if batch.is_nested else batch.shape
    if issubclass(kind, Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return () if batch.is_nested else batch.shape
    if depth:
        for part in batch[:WIDEST] if kind is list or kind is tuple else _parts(batch):
            if shape := first_shape(part, depth - 1):
                return shape
    return ()


_guarded_shape = guarded(first_shape)


def size_in_bytes(batch: Any, widest: int = WIDEST) -> int:
    tensors = (leaf for leaf in leaves(batch, widest) if isinstance(leaf, Tensor))
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def leaves(batch: Any, widest: int = WIDEST, depth: int = DEEPEST) -> Iterator[Any]:
    """What its lists, tuples and dictionaries hold."""
    parts = _parts(batch, widest) if depth else []
    for part in parts:
        yield from leaves(part, widest, depth - 1)
    if not parts:
        yield batch


def named_leaves(
    batch: Any, widest: int, name: str = "", depth: int = DEEPEST
) -> Iterator[tuple[str, Any]]:
    """The same, with the way to each: ``0``, ``inputs.input_ids``."""
    parts = _parts(batch, widest) if depth else []
    mapping = _mapping(batch)
    keys = range(len(parts)) if mapping is None else dict.keys(mapping)
    for number, (key, part) in enumerate(zip(keys, parts, strict=False)):
        step = key if type(key) is str else str(number)
        yield from named_leaves(part, widest, f"{name}.{step}" if name else step, depth - 1)
    if not parts:
        yield name, batch


def _mapping(batch: Any) -> dict[Any, Any] | None:
    if UserDict in type(batch).__mro__:  # such as a tokenizer's output
        batch = vars(batch).get("data")
    return batch if issubclass(type(batch), dict) else None


def _parts(batch: Any, widest: int = WIDEST) -> list[Any]:
    if (mapping := _mapping(batch)) is not None:
        return list(dict.values(mapping))[:widest]
    if issubclass(type(batch), list):
        return list.__getitem__(batch, slice(widest))
    return list(tuple.__iter__(batch))[:widest] if issubclass(type(batch), tuple) else []
