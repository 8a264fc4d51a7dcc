"""The loss and the gradient norm, as the script's own calls show them.

A value on the CPU is read at once. One on a device is copied there, and goes to the host with its
neighbours when the device's clock can read it without a wait. The collector makes sense of them.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_float
from functools import partial
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from steptop.protocol import values
from steptop.protocol.messages import Message, ValuesNote
from steptop.tracer.core import guarded, is_the_jobs, tolerating, tracer
from steptop.tracer.probes import batches
from steptop.tracer.probes.patches import Function, Patches, followed_by

Value = tuple[int, int, Any]  # time, kind, and a number or a copy on the device

FETCH_EVERY_NS = 100_000_000
MAX_UNFETCHED = 1024
_SHARDED = "torch.distributed.fsdp.sharded_grad_scaler"

_LOSS = values.LOSS
_FLOAT, _float_at = torch.float32, c_float.from_address
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_profiled = torch._C._autograd._profiler_enabled


@contextmanager
def _unseen() -> Iterator[None]:
    """Our operators reach neither a tensor's subclass nor the script's profiler."""
    if profiled := _is_profiled():
        torch._C._autograd._enable_record_function(False)
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        if profiled:
            torch._C._autograd._enable_record_function(True)


class StepValues:
    """The values that wait to be sent, in the order of their calls."""

    def __init__(self) -> None:
        self.add_now: Callable[[Value], None] = tracer.values.extend
        self.reset()

    def reset(self) -> None:
        self.add = self.add_now
        self.updates = 0
        self.scaled: tuple[Callable[[], object], Tensor] | None = None  # result, and what it was of
        self.scales = False  # a scaler is at work in this update
        self._unfetched: list[Value] = []
        self._latest: list[Value] | None = None  # of those that are under way
        self._fetched_ns = 0
        self._is_bad = False  # the latest loss was not finite

    def backward(self, root: Any, at_ns: int) -> None:
        """The commonest case is kept short, since it is paid for in every step."""
        if type(root) is Tensor and root.dtype is _FLOAT and root.is_cpu and not root.ndim:
            try:
                address = root.data_ptr()
            except RuntimeError as error:  # it has no value, as under a transform
                if is_the_jobs(error):
                    raise
                return
            if address and not self.scaled:
                loss = _float_at(address).value  # with no operator, which costs thrice as much
                self.add((at_ns, _LOSS, loss))
                if loss - loss or self._is_bad:
                    self._judge(loss)
                return
        self._backward(root)

    @guarded
    def _backward(self, root: Any) -> None:
        scaled, self.scaled = self.scaled, None
        if scaled and scaled[0]() is root:
            self._take(values.SCALED_LOSS, scaled[1])
        else:
            self._take(values.SCALED_LOSS if self.scales else values.LOSS, root)

    @guarded
    def norm(self, norm: Any) -> None:
        self._take(values.SCALED_NORM if self.scales else values.NORM, norm)

    def _take(self, kind: int, tensor: Any) -> None:
        began_ns = perf_counter_ns()
        if not _is_readable(tensor):
            return
        with tolerating(RuntimeError, TypeError), _unseen():
            if tensor.numel() != 1 or tensor.is_complex():
                return
            if tensor.is_cpu:
                self.add((began_ns, kind, value := float(tensor.detach())))
                if kind in (values.LOSS, values.SCALED_LOSS):
                    self._judge(value)
            elif tracer.devices.can_fetch(tensor.device):
                # A copy, since the script may write to it, and a view holds all of its base.
                copy = tensor.detach().reshape(()).to(torch.float32, copy=True)
                self.add = self._add_in_turn
                self.add((began_ns, kind, copy))
        tracer.own_ns += perf_counter_ns() - began_ns

    def _add_in_turn(self, value: Value) -> None:
        self._unfetched.append(value)
        if value[0] - self._fetched_ns > FETCH_EVERY_NS or len(self._unfetched) >= MAX_UNFETCHED:
            self.fetch()

    @guarded
    def fetch(self) -> None:
        """Starts the copies on their way to the host, all in one."""
        if not self._unfetched or tracer.devices.is_capturing() or _dispatch_modes():
            return
        taken, self._unfetched, self._fetched_ns = self._unfetched, [], perf_counter_ns()
        copies = [value for _, _, value in taken if isinstance(value, Tensor)]
        bare = [(at, kind, None if isinstance(v, Tensor) else v) for at, kind, v in taken]
        if copies:
            self._latest = bare
            with _unseen():
                tracer.devices.fetch(copies, partial(self._arrived, bare))
        elif self._latest is not None:  # they follow those that are under way
            self._latest.extend(bare)
        else:
            self._arrived(bare, [])

    def _arrived(self, taken: list[Value], numbers: list[float]) -> None:
        read, self._latest = iter(numbers), None if taken is self._latest else self._latest
        for at_ns, kind, value in taken:
            self.add_now((at_ns, kind, number := next(read) if value is None else value))
            if kind in (values.LOSS, values.SCALED_LOSS):
                self._judge(number)

    @guarded
    def _judge(self, loss: float) -> None:
        """The latest batches are sent while they are still known. The collector picks the one."""
        if math.isfinite(loss):
            self._is_bad = False
        elif not self._is_bad:
            self._is_bad = True
            batches.note_indices()

    def fill(self, message: Message) -> None:
        if taken := tracer.values[:]:
            del tracer.values[: len(taken)]
            tracer.notes.append(ValuesNote(taken))


step_values = StepValues()


def _is_readable(tensor: Any) -> bool:
    """Not while something traces or counts operators, nor a fake or a distributed tensor."""
    kind = type(tensor)
    is_torchs_own = kind is not Tensor and kind.__module__.startswith("torch.")
    return issubclass(kind, Tensor) and not is_torchs_own and not _dispatch_modes()


def install(patches: Patches) -> None:
    patches.on_removal(step_values.reset)
    patches.wrap(torch.amp.GradScaler, "scale", after(_scaled))
    patches.wrap(torch.amp.GradScaler, "update", after(_scaler_updated))
    if hasattr(clip_grad, "_get_total_norm"):  # so it does not matter how the script names it
        patches.wrap(clip_grad, "_get_total_norm", after(_normed))
        patches.wrap(torch.nn.utils, "clip_grads_with_norm_", after(_clipped))
    else:
        patches.wrap(clip_grad, "clip_grad_norm_", after(_normed))
        patches.replace(torch.nn.utils, "clip_grad_norm_", clip_grad.clip_grad_norm_)
    patches.install_after_import(_SHARDED, "sharded scaler", _install_sharded)
    patches.install_after_import("accelerate.accelerator", "accelerate", _install_accelerate)


def _install_sharded(patches: Patches) -> None:
    patches.wrap(sys.modules[_SHARDED].ShardedGradScaler, "scale", after(_scaled))
    patches.wrap(sys.modules[_SHARDED].ShardedGradScaler, "update", after(_scaler_updated))


def _install_accelerate(patches: Patches) -> None:
    patches.wrap(sys.modules["accelerate.accelerator"].Accelerator, "backward", after(_divided))


def after(see: Callable[[Any, tuple[Any, ...]], None]) -> Callable[[Function], Function]:
    """Shows ``see`` the result and the arguments of each call on the training thread."""

    def show(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if get_ident() == tracer.training_thread and not tracer.in_phase:
            see(result, (*args, *kwargs.values()))

    return followed_by(show)


@guarded
def _scaled(result: Any, args: tuple[Any, ...]) -> None:
    if len(args) > 1 and result is not args[1] and _is_readable(args[1]):
        with _unseen():
            if args[1].numel() == 1:
                step_values.scaled = weakref.ref(result), args[1].detach()
        step_values.scales = True


@guarded
def _scaler_updated(result: Any, args: tuple[Any, ...]) -> None:
    if step_values.scales:
        step_values.scales, step_values.scaled = False, None
        step_values.add((perf_counter_ns(), values.SCALER_UPDATE, 0.0))


def _normed(result: Any, args: tuple[Any, ...]) -> None:
    step_values.norm(result)


def _clipped(result: Any, args: tuple[Any, ...]) -> None:
    step_values.norm(args[2] if len(args) > 2 else None)


@guarded
def _divided(result: Any, args: tuple[Any, ...]) -> None:
    state = vars(args[0])
    divisor = getattr(state.get("gradient_state"), "num_steps", 1)
    if divisor > 1 and state.get("deepspeed_engine_wrapped") is None:
        step_values.add((perf_counter_ns(), values.DIVISOR, float(divisor)))
