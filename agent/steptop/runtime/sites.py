"""Tells the user's lines from the libraries', and gives each line a number."""

from __future__ import annotations

import itertools
import linecache
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import FrameType

from steptop.wire.entries import Site
from steptop.wire.places import MAX_DEPTH, is_library, source_text

MAX_SITES = 20_000
_OWN = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")

Place = tuple[str, int, str, bool]  # path, line, function, and whether it is the user's


def library_folders() -> list[str]:
    paths = sysconfig.get_paths()
    folders = {paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")}
    folders |= {*site.getsitepackages(), site.getusersitepackages()}
    # Either may be used from a checkout.
    folders |= {_OWN, os.path.dirname(sys.modules["torch"].__file__ or __file__)}
    return sorted(os.path.join(folder, "") for folder in folders)


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


class Sites:
    def __init__(self, announce: Callable[[Site], None]) -> None:
        self.libraries = library_folders()
        self._announce = announce
        self._users: dict[str, bool] = {}
        self._ids: dict[tuple[str, int], int] = {}
        self._next_id = itertools.count(1)

    def is_users(self, frame: FrameType) -> bool:
        path = frame.f_code.co_filename
        known = self._users.get(path)
        if known is None:
            hidden = frame.f_globals.get("__tracebackhide__") is True
            known = not hidden and not is_library(path, self.libraries)
            if len(self._users) < MAX_SITES:
                self._users[path] = known
        return known

    def users_frame(self, frame: FrameType | None) -> FrameType | None:
        while frame is not None and not self.is_users(frame):
            frame = frame.f_back
        return frame

    def caller(self) -> int:
        """The innermost line of the user's that the present thread is in."""
        return self.of(self.users_frame(sys._getframe(1)))

    def of(self, frame: FrameType | None) -> int:
        return 0 if frame is None else self.at(*self._place(frame))

    def at(self, path: str, line: int, function: str, users: bool = True) -> int:
        known = self._ids.get((path, line))
        if known is None:
            if len(self._ids) >= MAX_SITES:
                return 0
            known = next(self._next_id)
            text = source_text(linecache.getline(path, line))
            self._announce(Site(known, _shown(path), line, function, text, users))
            self._ids[path, line] = known
        return known

    def places(self, frame: FrameType | None) -> list[Place]:
        """Innermost first. They keep nothing alive, so their source may be read at leisure."""
        frames = (one for one in outward(frame) if not one.f_code.co_filename.startswith(_OWN))
        return [self._place(one) for one in itertools.islice(frames, MAX_DEPTH)]

    def stack(self, places: list[Place]) -> list[int]:
        return [self.at(*place) for place in reversed(places)]

    def _place(self, frame: FrameType) -> Place:
        code = frame.f_code
        return code.co_filename, frame.f_lineno or 0, code.co_name, self.is_users(frame)


def _shown(path: str) -> str:
    """A notebook's code lies in a file of no meaning to its author."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None
    cell = getattr(getattr(shell, "compile", None), "_filename_map", {}).get(path)
    return path.encode(errors="replace").decode() if cell is None else f"Cell In[{cell}]"
