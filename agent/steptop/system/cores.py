"""The kinds of core that a machine has."""

from __future__ import annotations

import ctypes
from functools import cache

import psutil


@cache
def efficiency_cores() -> int | None:
    """Apple's chips have up to three levels of cores, and not always a slow one."""
    if not psutil.MACOS:
        return None
    levels = [f"hw.perflevel{level}" for level in range(3)]
    slow = (level for level in levels if _sysctl(f"{level}.name").startswith(b"Efficiency"))
    return sum(int.from_bytes(_sysctl(f"{level}.logicalcpu"), "little") for level in slow)


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    ask = ctypes.CDLL(None).sysctlbyname
    failed = ask(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]
