"""The base of every entry."""

from __future__ import annotations

from msgspec import Struct


class Packed(Struct, array_like=True, omit_defaults=True, gc=False):
    """Encoded by position."""
