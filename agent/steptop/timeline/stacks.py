"""Gets a process's Python stack from its faulthandler, which needs neither the GIL nor ptrace."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from steptop.timeline.catalog import Catalog
from steptop.wire.counters import STACK_SIGNAL, stack_path
from steptop.wire.entries import Site
from steptop.wire.places import MAX_DEPTH, is_library, source_text

# A signal cuts short a sleep or poll in C code that does not retry, so it is sent sparingly.
ASK_AFTER_US = 8_000_000
ASK_EVERY_US = 30_000_000
LONGEST_DUMP = 1 << 16

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_OURS = re.compile(r"/steptop/(probes|runtime|clocks)/")


def is_safe_to_signal(pid: int) -> bool:
    """For a process that holds the GIL, and so is in C code: it computes, or waits for a lock."""
    with suppress(OSError):  # Linux only
        return "futex" in Path(f"/proc/{pid}/wchan").read_text() or _is_running(pid)
    return False


def _is_running(pid: int) -> bool:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("R")


class StackReader:
    def __init__(self, folder: Path, pid: int) -> None:
        self._pid, self._path = pid, stack_path(folder, pid)
        self._asked_us: int | None = None
        self._awaited = False

    def ask(self, now_us: int, urgently: bool = False) -> None:
        if urgently or self._asked_us is None or now_us - self._asked_us >= ASK_EVERY_US:
            self._asked_us = now_us
            with suppress(OSError):
                os.truncate(self._path, 0)
                os.kill(self._pid, STACK_SIGNAL)
                self._awaited = True

    def answer(self, catalog: Catalog, libraries: Sequence[str]) -> list[int]:
        """The sites, outermost first, once they have come."""
        text = ""
        if self._awaited:
            with suppress(OSError), self._path.open(errors="replace") as file:
                text = file.read(LONGEST_DUMP)
        frames = [frame for frame in _FRAME.findall(text) if not _OURS.search(frame[0])]
        self._awaited &= not frames
        sites = (
            _site(path, line, name, libraries) for path, line, name in frames[:MAX_DEPTH][::-1]
        )
        return [catalog.site(site) for site in sites]

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def _site(path: str, line: str, function: str, libraries: Sequence[str]) -> Site:
    path = _unescaped(path)
    lines = linecache.getlines(path) if os.path.isabs(path) and os.path.isfile(path) else []
    hidden = any(text.startswith("__tracebackhide__ = True") for text in lines)
    text = source_text(lines[int(line) - 1]) if 0 < int(line) <= len(lines) else ""
    users = not hidden and not is_library(path, libraries)
    return Site(0, path, int(line), _unescaped(function), text, users)


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda found: chr(min(int(found[found.lastindex or 1], 16), 0x10FFFF)), text)
    return text.encode(errors="replace").decode()
