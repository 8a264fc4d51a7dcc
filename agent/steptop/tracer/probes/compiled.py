"""torch.compile: the time that it takes, and calls of compiled functions, which hide the rest."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from threading import get_ident
from time import perf_counter_ns
from types import CodeType
from typing import Any

import torch

from steptop.protocol import marks
from steptop.protocol.entries import Compilation
from steptop.protocol.masking import mask
from steptop.protocol.messages import CallNote
from steptop.system.weak import WeakTable
from steptop.tracer.core import CALLS_MODEL, guarded, tracer
from steptop.tracer.probes.patches import Function, Patches, hide_own_frame
from steptop.tracer.sites import outward

MAX_REASON = 200
_LAZY_COMPILERS = [  # where backward is compiled at its first run, in new and in old versions
    f"torch._functorch._aot_autograd.{name}"
    for name in ("runtime_wrappers", "jit_compile_runtime_wrappers")
]
_END_COMPILE = marks.word(marks.END, marks.COMPILE)
_END_COMPILED = marks.word(marks.END, marks.COMPILED)


def install(patches: Patches) -> None:
    patches.install_after_import("torch._dynamo", "recompiles", _install_compiler)
    patches.install_after_import("torch._dynamo", "compiled functions", _install_calls)
    for module in _LAZY_COMPILERS:
        patches.install_after_import(module, "compiled backward", partial(_install_lazy, module))


def _install_compiler(patches: Patches) -> None:
    patches.wrap(sys.modules["torch._dynamo.convert_frame"], "_compile", _timed_compiler)


def _install_lazy(module: str, patches: Patches) -> None:
    if hasattr(sys.modules[module], "track_graph_compiling"):
        patches.wrap(sys.modules[module], "track_graph_compiling", _timed_lazily)


def _timed_lazily(original: Function) -> Function:
    @contextmanager
    def timed(context: AbstractContextManager[object]) -> Iterator[None]:
        # On a device this is autograd's thread, while the training thread waits for it.
        mark = tracer.mark if get_ident() == tracer.training_thread else tracer.stamp
        mark(marks.COMPILE)
        try:
            with context:
                yield
        finally:
            mark(_END_COMPILE)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        context = original(*args, **kwargs)
        is_lazy = tracer.on and tracer.in_phase and torch._C._current_graph_task_id() >= 0
        return timed(context) if is_lazy else context

    return wrapper


def _timed_compiler(original: Function) -> Function:
    def wrapper(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        began_ns, was_in_phase = perf_counter_ns(), tracer.in_phase
        timed = tracer.on and _begin_compile()
        made = None
        try:
            made = original(code, *args, **kwargs)
            return made
        except BaseException as error:
            hide_own_frame(error)
            raise
        finally:
            if timed:
                tracer.in_phase = was_in_phase
                _end_compile(code, began_ns, getattr(made, "guarded_code", made) is not None)

    return wrapper


@guarded
def _begin_compile() -> bool:
    if not tracer.is_training_thread():
        return False
    tracer.in_phase = True  # it traces modules and backward passes that do not really run
    tracer.mark(marks.COMPILE)
    return True


@guarded
def _end_compile(code: CodeType, began_ns: int, made: bool) -> None:
    tracer.mark(_END_COMPILE)
    if made:
        now_ns, sites = perf_counter_ns(), tracer.sites
        definition = sites.at(code.co_filename, code.co_firstlineno, code.co_name)
        duration_us, reason = (now_ns - began_ns) // 1000, _failed_guard(code)
        tracer.notes.append(
            Compilation(
                0, now_ns // 1000, duration_us, code.co_name, definition, sites.caller(), reason
            )
        )


def _failed_guard(code: CodeType) -> str | None:
    with suppress(AttributeError, LookupError):
        failure = sys.modules["torch._dynamo.utils"].guard_failures.get(code, [])[-1]
        text = str(getattr(failure, "reason", failure))
        return mask(text.split("#")[0].splitlines()[0].strip())[:MAX_REASON]
    return None


def _install_calls(patches: Patches) -> None:
    """Uses the hooks that Dynamo runs around a compiled call, which changes nothing of the call."""
    frames = sys.modules["torch._dynamo.eval_frame"]
    contexts = WeakTable[bool]()

    def add_hook(context: Any) -> None:
        contexts[context] = True
        word = marks.word(marks.COMPILED, id(context) >> 4 & 0xFFFFFFFF)
        context.enter_exit_hooks.append(partial(_enter, word))

    def remove_hooks() -> None:
        for context in contexts:
            hooks = context.enter_exit_hooks
            hooks[:] = [hook for hook in hooks if getattr(hook, "func", None) is not _enter]

    def hooked(original: Function) -> Function:
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if tracer.on and not kwargs.get("export"):
                guarded(add_hook)(self)

        return wrapper

    patches.wrap(frames.OptimizeContext, "__init__", hooked)
    patches.on_removal(remove_hooks)


def _enter(word: int) -> Callable[[], object]:
    return _leave if not tracer.in_phase and tracer.on and _begin_call(word) else bool


@guarded
def _begin_call(word: int) -> bool:
    if not tracer.is_training_thread(CALLS_MODEL):
        return False
    if word not in tracer.words:
        tracer.words[word] = word
        tracer.notes.append(CallNote(word, tracer.sites.caller()))
        tracer.devices.saw(_argument_devices())
    tracer.mark(word)
    return True


def _argument_devices() -> list[Any]:
    """The hook is told nothing of the call, and no module may ever be called outside it."""
    for frame in outward(sys._getframe(1)):
        in_dynamo = frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
        if in_dynamo and "args" in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            return [arg.device for arg in frame.f_locals["args"] if isinstance(arg, torch.Tensor)]
    return []


def _leave() -> None:
    tracer.mark(_END_COMPILED)
