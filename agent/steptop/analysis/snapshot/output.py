"""The job's output as a terminal would have left it, with nothing in it that a terminal obeys."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from steptop.analysis import units
from steptop.analysis.state import JobState

# Line feed, carriage return, backspace, cursor up and erase in line: all that progress bars use.
_MOVES = re.compile(r"(\n|\r|\x08|\x1b\[\d{0,4}A|\x1b\[[02]?K)")


@dataclass(frozen=True)
class Output:
    captured: bool
    lines: tuple[str, ...]
    skipped: int  # bytes


def output(job: JobState) -> Output:
    captured = bool(job.output) or (job.info is not None and job.info.output_captured)
    return Output(captured, terminal_lines(job.output), job.output_skipped)


@functools.lru_cache(maxsize=1)
def terminal_lines(text: str) -> tuple[str, ...]:
    lines, row, column = [""], 0, 0
    for piece in filter(None, _MOVES.split(text)):
        if piece == "\n":
            row, column = row + 1, 0
            if row == len(lines):
                lines.append("")
        elif piece == "\r":
            column = 0
        elif piece == "\x08":
            column = max(column - 1, 0)
        elif not _MOVES.fullmatch(piece):
            piece = piece if piece.isprintable() else units.plain(piece.expandtabs())
            line = lines[row].ljust(column)
            lines[row] = line[:column] + piece + line[column + len(piece) :]
            column += len(piece)
        elif piece.endswith("A"):
            row = max(row - int(piece[2:-1] or 1), 0)
        else:
            lines[row] = "" if "2" in piece else lines[row][:column]
    while lines and not lines[-1].strip():
        lines.pop()
    return tuple(line.rstrip() for line in lines)
