"""Python functions that take the place of built-in ones."""

from __future__ import annotations


class Unbound(staticmethod):  # type: ignore[type-arg]
    """As a built-in function, it does not become a method in a class, and is pickled by name."""

    def __reduce__(self) -> str:
        return self.__name__
