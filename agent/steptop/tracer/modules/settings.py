"""Reads from modules and optimizers the settings that make work slow or needless."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import _default_to_fused_or_foreach

from steptop.protocol.entries import DENSE, UNUSED, Unbatched
from steptop.tracer.core import tolerating, tracer
from steptop.tracer.memory import parts
from steptop.tracer.modules.timer import StepTimer
from steptop.tracer.modules.tree import Branch

SPARSE = 20  # rows of a table for each one that a step looks up
MANY_TENSORS = 30
SMALL_TENSOR = 10_000  # elements; on the CPU, larger ones gain nothing from batching
_HALVES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class Gradients:
    """Sets the gradients that a step computed against what the optimizers hold."""

    def __init__(self, timer: StepTimer, versions: dict[int, int]) -> None:
        """``versions`` is kept from look to look: those of the weights that no optimizer has."""
        self._timer = timer
        held = {
            id(weight): weight.numel()
            for optimizer in parts.optimizers
            for weight in _weights(optimizer)
        }
        self.optimized = sum(held.values())
        loose = {id(w): w for branch in timer.tree for w in self.of(branch) if id(w) not in held}
        # An optimizer of copies or shards has weights that backward never reaches.
        apart = sum(size for key, size in held.items() if key not in timer.leaves)
        direct = held and 2 * apart < sum(weight.numel() for weight in loose.values())
        # Weights that have changed since the last look are updated by hand.
        now = {key: weight._version for key, weight in loose.items()}
        self._unused = {key for key in now if direct and versions.get(key) == now[key]}
        self._held = set(held)
        if timer.leaves:
            versions.clear()
            versions.update(now)

    def of(self, branch: Branch) -> list[torch.Tensor]:
        """A module's own weights that got a gradient."""
        own = getattr(branch.module(), "_parameters", {}).values()
        return [weight for weight in own if id(weight) in self._timer.leaves]

    def waste(self, branch: Branch) -> int:
        weights = self.of(branch)
        if weights and all(id(weight) in self._unused for weight in weights):
            return UNUSED
        if branch.lookups and len(weights) == 1 and id(weights[0]) in self._held:
            large = weights[0].shape[0] >= SPARSE * branch.lookups
            tied = id(weights[0]) in self._timer.not_only_looked_up
            if large and not tied and not vars(branch.module()).get("sparse"):
                return DENSE
        return 0


def slow_dtype(branch: Branch) -> str | None:
    """The type that a module computes in, going by its largest tensor, if that is a slow one."""
    size, dtype = branch.largest
    stores = (getattr(branch.module(), name, {}) for name in ("_parameters", "_buffers"))
    for tensor in (tensor for store in stores for tensor in store.values()):
        if tensor is not None and tensor.dtype == torch.float64 and 8 * tensor.numel() > size:
            dtype = tensor.dtype
    slow = dtype == torch.float64 or (dtype in _HALVES and not _is_native(dtype))
    return str(dtype).removeprefix("torch.") if slow else None


def _is_native(dtype: Any) -> bool:
    device = tracer.devices.device
    with tolerating(AttributeError, RuntimeError):
        if device is None:
            return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{_HALVES[dtype]}_supported")())
        if device.type == "cuda" and dtype == torch.bfloat16 and not torch.version.hip:
            return torch.cuda.get_device_properties(device).major >= 8
    return True


def unbatched() -> Unbatched | None:
    """The largest optimizer that goes through many tensors one at a time."""
    found = filter(None, map(_unbatched, parts.optimizers))
    return max(found, key=lambda each: each.tensors, default=None)


def _unbatched(optimizer: Any) -> Unbatched | None:
    weights, groups = list(_weights(optimizer)), vars(optimizer).get("param_groups", [])
    if len(weights) < MANY_TENSORS:
        return None
    name, device = type(optimizer).__name__, weights[0].device.type
    if device == "cpu" and sum(weight.numel() for weight in weights) > SMALL_TENSOR * len(weights):
        return None
    settings = max(groups, key=lambda group: len(group["params"]))
    if "foreach" not in settings and "fused" not in settings:
        return Unbatched(name, len(weights), "class")
    asked = settings.get("foreach") or settings.get("fused")
    if settings.get("foreach") is False and not asked:
        return Unbatched(name, len(weights), "setting")
    if 2 * len(groups) > len(weights) and (asked or device == "cuda"):
        return Unbatched(name, len(weights), "groups")
    if device == "cuda" and not asked and not _default_to_fused_or_foreach(weights, False)[1]:
        return Unbatched(name, len(weights), "tensors")
    return None


def _weights(optimizer: Any) -> Iterator[torch.Tensor]:
    for group in vars(optimizer).get("param_groups", ()):
        yield from (weight for weight in group["params"] if weight.requires_grad)
