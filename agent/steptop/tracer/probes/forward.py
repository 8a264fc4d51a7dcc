"""The outermost call of a module is a forward pass."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from functools import wraps
from threading import get_ident
from time import perf_counter_ns
from types import SimpleNamespace, TracebackType
from typing import Any

import torch

from steptop.protocol import marks
from steptop.protocol.messages import CallNote
from steptop.system.weak import WeakTable
from steptop.tracer.core import CALLS_MODEL, MAIN_CALLS_MODEL, guarded, tracer
from steptop.tracer.devices import NOT_ASYNCHRONOUS
from steptop.tracer.memory import errors, parts
from steptop.tracer.modules.observer import observers
from steptop.tracer.probes import batches, exchange, model_ids
from steptop.tracer.probes.dynamo import is_compiling
from steptop.tracer.probes.patches import Function, Patches, hide_own_frame
from steptop.tracer.sampler import NOT_MODELS

SURVEYS = 3  # of all of a module's parameters; later looks take only the first
_END = marks.word(marks.END, marks.FORWARD)
_HAS_WEIGHTS = marks.WEIGHTS << marks.BITS
_NOT_A_MODEL = 0
_TORCHS_CALL = ("_compiled_call_impl", "_call_impl")  # it only chooses between these

_words, _stamp, _grad_enabled = tracer.module_words, tracer.marks.extend, torch.is_grad_enabled
_seen = WeakTable[int]()  # how often a module has been registered


def install(patches: Patches) -> None:
    original = torch.nn.Module.__call__
    if getattr(original, "__code__", _timed.__code__).co_names == _TORCHS_CALL:
        patches.replace(torch.nn.Module, "__call__", wraps(original)(_timed(original, True)))
    else:  # another library's, or that of a torch that we do not know
        patches.wrap(torch.nn.Module, "__call__", _timed)
    patches.on_removal(_seen.clear)
    patches.on_removal(parts.forget)


def _timed(original: Function, stands_in: bool = False) -> Function:
    """Standing in for torch's function adds no frame, and next to no time, to nested calls."""
    own_words = _words if stands_in else {}

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(self, *args, **kwargs)
        word = compiled = None
        try:
            # Each instruction shows in a tiny step, so the two commonest cases come first.
            if tracer.in_phase:
                if stands_in and not (kwargs or observers) and len(args) == 1:  # noqa: SIM102
                    if self._compiled_call_impl is None:
                        return self._call_impl(args[0])
            elif (
                get_ident() == tracer.plain_thread
                and (known := own_words.get(id(self)))
                and (word := known[1] if _grad_enabled() and self.training is True else known[0])
            ):
                tracer.in_phase = True
                _stamp((perf_counter_ns(), word))
                if self._compiled_call_impl is None:
                    if not kwargs and len(args) == 1:
                        return self._call_impl(args[0])
                    return self._call_impl(*args, **kwargs)
            elif tracer.on:
                learns = _grad_enabled() and getattr(self, "training", None) is True
                known = _words.get(id(self)) if get_ident() == tracer.training_thread else None
                if not known or (word := known[learns]) is None:
                    word = _register(self, args, learns)
                if word:
                    tracer.in_phase = True
                    tracer.mark(word)
                    if tracer.devices.memory and word & _HAS_WEIGHTS:
                        errors.note_input(word, args, kwargs)
            if observers and (observer := observers[0]).enter(self, args, bool(word)):
                result = None
                try:
                    if not stands_in:
                        return (result := original(self, *args, **kwargs))
                    compiled = self._compiled_call_impl
                    call = self._call_impl if compiled is None else compiled
                    return (result := call(*args, **kwargs))
                finally:
                    observer.leave(result)
            if not stands_in:
                return original(self, *args, **kwargs)
            if (compiled := self._compiled_call_impl) is not None:
                return compiled(*args, **kwargs)
            # A call without stars stays in the interpreter's loop, which is much cheaper.
            if not kwargs and len(args) == 1:
                return self._call_impl(args[0])
            return self._call_impl(*args, **kwargs)
        except RecursionError:  # there is no room to mend its traceback
            raise
        except BaseException as error:
            if stands_in:
                if word:
                    tracer.on_error(error)
                _replace_own_frame(error, _torchs_entry(original, compiled is not None))
            else:
                hide_own_frame(error)
            raise
        finally:
            if word:
                tracer.in_phase = False
                if tracer.plain_thread:
                    _stamp((perf_counter_ns(), _END))
                else:
                    tracer.mark(_END)

    return wrapper


def _torchs_entry(original: Function, compiled: bool) -> TracebackType | None:
    """The traceback entry that torch's function would have left, from a call of it that fails."""
    try:
        original(SimpleNamespace(_compiled_call_impl=next if compiled else None, _call_impl=next))
    except TypeError as error:
        return error.__traceback__ and error.__traceback__.tb_next
    return None


def _replace_own_frame(error: BaseException, entry: TracebackType | None) -> None:
    if entry and error.__traceback__:
        entry.tb_next, error.__traceback__ = error.__traceback__.tb_next, entry


@guarded
def _register(module: torch.nn.Module, args: tuple[object, ...], learns: bool) -> int | None:
    """The word for this module's calls, or none if they are no forward passes of the loop's."""
    if any(base.__module__.startswith(NOT_MODELS) for base in type(module).__mro__):
        _words[id(module)] = [_NOT_A_MODEL, _NOT_A_MODEL]
        return None
    if not hasattr(module, "training"):  # Module.__init__ has not run
        return None
    if not tracer.is_training_thread(CALLS_MODEL):
        return None
    tracer.priority = max(tracer.priority, MAIN_CALLS_MODEL)
    first = next(_parameters(module), None)
    placed: list[torch.device] = []
    if first is None:  # by its class, since a loss may be made anew for each call
        identity = zlib.crc32(type(module).__qualname__.encode()) << 2
        tensors = [value for value in args[:2] if isinstance(value, torch.Tensor)]
    else:
        identity = model_ids.number(module, _modules(module)) << 2 | marks.WEIGHTS
        parts.remember(parts.models, module)
        times = _seen[module] = (_seen.get(module) or 0) + 1
        batches.note_input(module, args, is_first=times == 1)
        exchange.saw(module)
        surveys = times <= SURVEYS
        tensors = list(_parameters(module)) if surveys else [first]
        placed = _other_devices(module, args) if surveys else []
    word = marks.word(marks.FORWARD, identity | marks.LEARNING * learns)
    _words.setdefault(id(module), [None, None])[learns] = word
    if word not in tracer.words:
        tracer.words[word] = word
        tracer.notes.append(CallNote(word, tracer.sites.models_caller()))
    tracer.devices.saw(dict.fromkeys([*(tensor.device for tensor in tensors), *placed]))
    return word


def _other_devices(model: torch.nn.Module, args: tuple[object, ...]) -> list[torch.device]:
    """Where it runs, though its weights lie elsewhere: replicated, or offloaded to the host."""
    places: list[object] = [arg.device for arg in args[:2] if isinstance(arg, torch.Tensor)]
    kind = next(_parameters(model)).device.type
    for module in _modules(model):
        if isinstance(module, torch.nn.DataParallel):
            places += vars(module).get("device_ids") or ()
        if hook := vars(module).get("_hf_hook"):  # Accelerate's
            places.append(getattr(hook, "execution_device", None))
    kind = "cuda" if kind in NOT_ASYNCHRONOUS else kind
    named = (f"{kind}:{place}" if isinstance(place, int) else place for place in places)
    return [
        torch.device(name)
        for name in named
        if isinstance(name, str | torch.device) and name != "disk"
    ]


def _parameters(module: Any) -> Iterator[torch.Tensor]:
    """Not ``parameters()``, which the script may have overridden."""
    for each in _modules(module):
        yield from (weight for weight in each._parameters.values() if weight is not None)


def _modules(module: Any) -> Iterator[Any]:
    waiting, seen = [module], set()
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield module
            waiting.extend(reversed(list(module._modules.values())))
