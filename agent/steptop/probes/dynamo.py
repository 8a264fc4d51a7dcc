"""Keeps torch.compile from seeing the agent: no added graph, break or cache entry."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

_PACKAGES = ("steptop.session", "steptop.probes", "steptop.runtime", "steptop.clocks")
_CALLS_USERS_CODE = ("in_phase", "timed_call")

_frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
is_compiling: Callable[[], bool] = (
    getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
    or getattr(torch._utils, "is_compiling", None)
    or bool
)


def skip_wrapper(code: CodeType) -> None:
    """The wrapper is left alone, but what it calls is compiled as usual."""
    _skip(code, "DEFAULT")


def skip_agent() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES):
            for code in _codes(module, name):
                _skip(code, "DEFAULT" if code.co_name in _CALLS_USERS_CODE else "SKIP")


def require_skipping() -> None:
    """For the probes that compiled code runs through."""
    if not hasattr(_frames, "set_code_exec_strategy") and not hasattr(_frames, "skip_code"):
        raise AttributeError("torch.compile cannot be told to skip a function")


def _skip(code: CodeType, callees: str) -> None:
    if hasattr(_frames, "set_code_exec_strategy"):
        actions = _frames._FrameAction
        strategy = _frames._FrameExecStrategy(actions.SKIP, getattr(actions, callees))
        _frames.set_code_exec_strategy(code, strategy)
    elif hasattr(_frames, "skip_code"):
        _frames.skip_code(code)


def _codes(holder: object, module: str) -> Iterator[CodeType]:
    for value in list(vars(holder).values()):
        value = value.fget if isinstance(value, property) else value
        if getattr(value, "__module__", None) != module:
            continue
        if isinstance(value, type):
            yield from _codes(value, module)
        for function in (value, getattr(value, "__wrapped__", None)):
            if isinstance(function, FunctionType):
                yield from _nested(function.__code__)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
