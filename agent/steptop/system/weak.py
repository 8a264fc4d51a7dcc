"""Weak references whose callbacks run no Python.

A signal's handler runs in whatever Python code comes next. In a callback, such as those of
``weakref``'s own containers, its KeyboardInterrupt or SystemExit would be printed and ignored.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class WeakTable(Generic[V]):
    """A value for each of the script's objects, by identity, for as long as that lives."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], V]] = {}
        self.clear = self._entries.clear

    def __setitem__(self, owner: object, value: V) -> None:
        self._entries[id(owner)] = weakref.ref(owner, partial(self._entries.pop, id(owner))), value

    def get(self, owner: object) -> V | None:
        entry = self._entries.get(id(owner))
        return entry[1] if entry else None

    def pop(self, owner: object) -> V | None:
        entry = self._entries.pop(id(owner), None)
        return entry[1] if entry else None

    def __contains__(self, owner: object) -> bool:
        return id(owner) in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        owners = [reference() for reference, _ in self._entries.copy().values()]
        return (owner for owner in owners if owner is not None)
