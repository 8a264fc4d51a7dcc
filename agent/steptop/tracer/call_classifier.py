"""Reads from the source what a frame is calling. Patching ``Tensor.to`` would change results."""

from __future__ import annotations

import dis
import itertools
import linecache
import re
import sys
from types import CodeType

import torch

from steptop.protocol.entries import COPY, PLAIN, QUEUED, READBACK, WAITING
from steptop.protocol.messages import MAYBE_READBACK, PAUSED, TAKING

COLLECTS = 32  # gc.collect(); it is never sent

# A leading dot is a method's: `self.input(x)` is a layer, and `x.float()` is a cast.
_KINDS = {
    **dict.fromkeys((".cpu", ".numpy", ".synchronize", "synchronize", ".nonzero"), READBACK),
    **dict.fromkeys(("float", "int", "bool", "print", "str", "format"), MAYBE_READBACK),
    **dict.fromkeys((".format", ".unique"), MAYBE_READBACK),
    **dict.fromkeys(("sleep", ".sleep", ".acquire", ".wait", "barrier", ".barrier"), WAITING),
    **dict.fromkeys((".select", ".poll", ".recv"), WAITING),
    **dict.fromkeys(("input", "getpass", ".getpass"), PAUSED),
}
_READ_BACK = (".item", ".tolist")  # without arguments; a recommender has a layer of that name
_COPIES = (".to", ".cuda", ".xpu")
_MAKERS = ("tensor", ".tensor", "as_tensor", ".as_tensor")
_ONLY_A_TYPE = re.compile(r"\s*(dtype\s*=\s*)?(torch\.(?!device)\w+|[\w.]*dtype)\s*")
# As a graph's input is filled. Arithmetic or a parameter's data is a copy within the device.
_PLAIN_SOURCE = re.compile(r"""\s*[\w.\[\]"']+\s*(,\s*non_blocking\s*=\s*[\w.]+\s*)?""")
_TO_HOST = re.compile(r"""(?:^|device\s*[=(])\s*["']cpu["'](?!\s*if\b)""")
_TESTS_A_VALUE = ("POP_JUMP", "JUMP_IF", "TO_BOOL", "FORMAT_", "UNARY_NOT", "CONVERT_VALUE")
_TO_BOOL = 16 if sys.version_info >= (3, 13) else 0  # a comparison that tests its own result
_NAME_AT_END = re.compile(r"(\.?\w+)\s*$")
_ANY_CALL = re.compile(r"(\.?\w+)\((?=([^)]*))")
_PRODUCTS = re.compile(r"(add|b|badd)?mm|matmul|einsum|tensordot|i?r?fft[2n]?|lstm|gru|apply")
_TELLING = {
    name.lstrip(".") for name in (*_KINDS, *_READ_BACK, *_COPIES, *_MAKERS, ".copy_", "collect")
}
MAX_KNOWN = 4096

# Not by the code object: one of torch.compile's that lives until exit prints errors as it goes.
_known: dict[tuple[str, bytes, int, int], int] = {}


def kind_of_call(code: CodeType, offset: int, line: int) -> int:
    key = (code.co_filename, code.co_code, offset, line)
    if key not in _known:
        if len(_known) >= MAX_KNOWN:
            _known.clear()
        _known[key] = _read_kind(code, offset, line)
    return _known[key]


def is_arithmetic(code: CodeType, offset: int, line: int) -> bool:
    """Whether it is what layers are made of: a matrix product, or a function of ``torch.nn``."""
    names = [name.lstrip(".") for name, _ in _callees(code, offset, line)]
    if any(_PRODUCTS.fullmatch(name) or name in vars(torch.nn.functional) for name in names):
        return True
    is_call = "CALL" in dis.opname[code.co_code[offset]]
    return not is_call and "@" in linecache.getline(code.co_filename, line)


def calls_method(code: CodeType, offset: int, line: int, name: str) -> bool:
    return name in code.co_names and f".{name}" in dict(_callees(code, offset, line))


def _read_kind(code: CodeType, offset: int, line: int) -> int:
    if code.co_name == "get" and code.co_filename.endswith(("queue.py", "queues.py")):
        return TAKING
    if code.co_name == "synchronize" and code.co_filename.endswith("streams.py"):
        return PLAIN  # its caller's line tells
    if "/distributed/fsdp/" in code.co_filename and code.co_name == "_unshard":
        return PLAIN  # its rate limiter waits for one layer, and leaves the queue full
    opname, argument = dis.opname[code.co_code[offset]], code.co_code[offset + 1]
    if opname.startswith(_TESTS_A_VALUE) or (opname == "COMPARE_OP" and argument & _TO_BOOL):
        return MAYBE_READBACK
    if _TELLING.isdisjoint(code.co_names + code.co_varnames + code.co_freevars + code.co_cellvars):
        return PLAIN  # as most of torch's frames are, whose long files then need not be read
    callees = _callees(code, offset, line)
    collects = ("collect", ".collect") if "gc" in code.co_names else ("collect",)
    if any(name in collects for name, _ in callees):
        return COLLECTS
    kinds = (_kind(name, arguments) for name, arguments in callees)
    return min((kind for kind in kinds if kind != PLAIN), default=PLAIN)


def _callees(code: CodeType, offset: int, line: int) -> list[tuple[str, str]]:
    """Names and arguments: of the very call from Python 3.11 on, before that of all in the line."""
    if not hasattr(code, "co_positions"):
        return _ANY_CALL.findall(linecache.getline(code.co_filename, line))
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    if first is None or last is None or start is None or end is None:
        return []
    lines = [linecache.getline(code.co_filename, n).encode() for n in range(first, last + 1)]
    if not lines:
        return []
    lines[-1] = lines[-1][:end]
    text = b"".join(lines)[start:].decode(errors="replace")
    depth = 0
    for place in range(len(text) - 1, -1, -1) if text.endswith(")") else ():
        depth += (text[place] == ")") - (text[place] == "(")
        if depth == 0:
            name = _NAME_AT_END.search(text[max(0, place - 80) : place])
            return [(name[1], text[place + 1 : -1])] if name else []
    return []


def _kind(name: str, arguments: str) -> int:
    fills = name == ".copy_" and _PLAIN_SOURCE.fullmatch(arguments) and ".data" not in arguments
    if name in _COPIES or fills or (name in _MAKERS and "device" in arguments):
        if name == ".to" and _ONLY_A_TYPE.fullmatch(arguments):
            return PLAIN
        if "non_blocking=True" in arguments.replace(" ", ""):
            return QUEUED
        return READBACK if _TO_HOST.search(arguments) else COPY
    if name in _READ_BACK and not arguments.strip():
        return READBACK
    return _KINDS.get(name, PLAIN)
