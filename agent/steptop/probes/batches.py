"""The size of a batch, read without running any of the script's own methods."""

from __future__ import annotations

from collections import UserDict
from typing import Any

from torch import Tensor

from steptop.wire.marks import SIZE_BITS

DEEPEST = 4
WIDEST = 64
LARGEST = (1 << SIZE_BITS) - 1


def leading_size(batch: Any, depth: int = DEEPEST) -> int:
    """The first dimension of its first tensor, or 0."""
    if isinstance(batch, Tensor):
        return 0 if batch.is_nested or not batch.ndim else min(batch.size(0), LARGEST)
    for part in _parts(batch) if depth else ():
        if size := leading_size(part, depth - 1):
            return size
    return 0


def size_in_bytes(batch: Any, depth: int = DEEPEST) -> int:
    if isinstance(batch, Tensor):
        return batch.numel() * batch.element_size()
    return sum(size_in_bytes(part, depth - 1) for part in _parts(batch)) if depth else 0


def _parts(batch: Any) -> list[Any]:
    if isinstance(batch, UserDict):  # such as a tokenizer's output
        batch = vars(batch).get("data")
    if isinstance(batch, dict):
        return list(dict.values(batch))[:WIDEST]
    if isinstance(batch, list):
        return list.__getitem__(batch, slice(WIDEST))
    return list(tuple.__iter__(batch))[:WIDEST] if isinstance(batch, tuple) else []
