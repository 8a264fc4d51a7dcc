"""What the agent and the collector must agree on when they name a line of code."""

from __future__ import annotations

import re
from collections.abc import Sequence

MAX_DEPTH = 64
MAX_TEXT = 200

_INSTALLED = re.compile(r"/(?:site|dist)-packages/|/torchinductor_")
_TYPED_IN = ("<stdin>", "<ipython-input", "<python-input")
_SECRET = re.compile(
    r"""((?:passw\w*|secret\w*|token|api_?key|\bkey)["']?\]?\s*[=:]\s*)(["'])[^"']{8,}\2""",
    re.IGNORECASE,
)


def is_library(path: str, libraries: Sequence[str]) -> bool:
    if path.startswith("<"):  # frozen or generated
        return not path.startswith(_TYPED_IN)
    return path.startswith(tuple(libraries)) or _INSTALLED.search(path) is not None


def source_text(line: str) -> str:
    """A line as it is recorded: short, and without a literal that looks like a secret."""
    return _SECRET.sub(r"\1\2***\2", line.strip())[:MAX_TEXT]
