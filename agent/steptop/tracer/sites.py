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

from steptop.protocol.entries import Site
from steptop.protocol.source_lines import MAX_DEPTH, is_users, source_text
from steptop.tracer.stacks import Position

MAX_SITES = 20_000
_OWN = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
STDLIB = os.path.dirname(os.__file__)  # sysconfig gives a link to it on Homebrew


def _torch_folder() -> str:
    return os.path.dirname(sys.modules["torch"].__file__ or __file__)


def library_folders() -> list[str]:
    paths = sysconfig.get_paths()
    folders = {paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")}
    folders |= {*site.getsitepackages(), site.getusersitepackages()}
    # Either may be used from a checkout.
    folders |= {_OWN, _torch_folder()}
    # Homebrew's Python names its standard library by a link, but imports it from the real place.
    folders.add(os.path.dirname(linecache.__file__))
    folders |= {os.path.realpath(folder) for folder in folders}
    return sorted(os.path.join(folder, "") for folder in folders)


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


class Sites:
    def __init__(self, announce: Callable[[Site], None]) -> None:
        self.libraries = library_folders()
        self.loops: set[tuple[str, str]] = set()  # libraries' functions that lead to a model call
        self._announce = announce
        self._ours = ("<", _OWN, os.path.join(_torch_folder(), ""))
        self._users: dict[str, bool] = {}
        self._ids: dict[tuple[str, int, int], int] = {}
        self._next_id = itertools.count(1)

    def is_users(self, path: str) -> bool:
        known = self._users.get(path)
        if known is None:
            known = is_users(path, self.libraries)
            if len(self._users) < MAX_SITES:
                self._users[path] = known
        return known

    def users_frame(self, frame: FrameType | None) -> FrameType | None:
        while frame is not None and not self.is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return frame

    def caller(self) -> int:
        """The innermost line of the user's that the present thread is in."""
        return self.of(self.users_frame(sys._getframe(1)))

    def models_caller(self) -> int:
        """As ``caller``, in a call of the model. Any library on the way to it runs the loop."""
        for frame in outward(sys._getframe(1)):
            path = frame.f_code.co_filename
            if self.is_third_party(path) and len(self.loops) < MAX_SITES:
                self.loops.add((path, frame.f_code.co_name))
        return self.caller()

    def is_third_party(self, path: str) -> bool:
        """Not the user's, nor Python's, torch's or ours."""
        standard = path.startswith(STDLIB) and "-packages/" not in path
        return not (standard or path.startswith(self._ours) or self.is_users(path))

    def of(self, frame: FrameType | None) -> int:
        if frame is None:
            return 0
        return self.at(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)

    def at(self, path: str, line: int, function: str, caller: int = 0) -> int:
        known = self._ids.get((path, line, caller))
        if known is None:
            if len(self._ids) >= MAX_SITES:
                return 0
            known = next(self._next_id)
            text = source_text(linecache.getline(path, line))
            users = self.is_users(path)
            self._announce(Site(known, _shown(path), line, function, text, users, caller))
            self._ids[path, line, caller] = known
        return known

    def stack(self, positions: list[Position]) -> list[int]:
        """Outermost first, without our own frames."""
        places = [(code.co_filename, line or 0, code.co_name) for code, _, line in positions]
        places = [place for place in places if not place[0].startswith(_OWN)]
        return [self.at(*place) for place in reversed(places[:MAX_DEPTH])]


def _shown(path: str) -> str:
    """A notebook's code lies in a file of no meaning to its author."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None
    cell = getattr(getattr(shell, "compile", None), "_filename_map", {}).get(path)
    return path if cell is None else f"Cell In[{cell}]"
