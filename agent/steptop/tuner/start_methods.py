"""Which ways of starting workers may be tried without running the user's script again."""

from __future__ import annotations

import ast
import io
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import FunctionType


def start_methods(own: str) -> list[str]:
    """The loader's own first. Never fork instead of it: that is unsafe with CUDA and on macOS."""
    return [own, "forkserver"] if own == "spawn" else [own]


def reimport_is_safe() -> bool:
    """A worker that is not forked imports the main module, and so runs all that is unguarded."""
    main = vars(sys.modules["__main__"])
    if (path := _imported_main()) is None:
        return True
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    lines = [line for frame, line in traceback.walk_stack(innermost) if frame.f_globals is main]
    with suppress(OSError, SyntaxError, ValueError):
        return bool(lines) and any(
            isinstance(node, ast.If)
            and "__name__" in ast.unparse(node.test)
            and node.lineno <= lines[-1] <= (node.end_lineno or 0)
            for node in ast.walk(ast.parse(Path(path).read_bytes()))
        )
    return False


def out_of_reach(*parts: object) -> str | None:
    """The name of a class or function among them that a worker which is not forked cannot find."""
    found: list[str] = []

    class Search(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            if isinstance(part, type | FunctionType) and part.__module__ == "__main__":
                found.append(part.__qualname__)
            return 0 if found or hasattr(type(part), "__dlpack__") else None  # arrays are skipped

    if _imported_main() is None:
        with suppress(Exception):  # the trial says what cannot be pickled
            Search(io.BytesIO()).dump(parts)
    return found[0] if found else None


def _imported_main() -> str | None:
    """The main module's file. Workers import neither a notebook nor a package's entry point."""
    main = vars(sys.modules["__main__"])
    is_entry_point = getattr(main.get("__spec__"), "name", "").endswith("__main__")
    return None if is_entry_point else main.get("__file__")
