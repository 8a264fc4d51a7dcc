"""The bytes of the weights, gradients and optimizer state, from the script's own objects.

Models and optimizers are held weakly, and tensors not at all: torch refuses to swap a tensor that
has a weak reference.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from steptop.system.weak import WeakTable
from steptop.tracer.core import guarded, is_the_jobs, tolerating

MAX_OWNERS = 256

models, optimizers = WeakTable[None](), WeakTable[None]()


class ModelBytes(NamedTuple):
    """``gradients`` is their size while they exist."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0


@guarded
def remember(known: WeakTable[None], owner: object) -> None:
    if owner not in known and len(known) < MAX_OWNERS:
        with tolerating(TypeError):
            known[owner] = None


def forget() -> None:
    models.clear()
    optimizers.clear()


def signature() -> tuple[int, ...]:
    """Changes when ``measure`` would, as when an optimizer has made its state."""
    states = (len(vars(each).get("state", ())) for each in optimizers)
    return len(models), *states


def measure(device: torch.device, present: bool = False) -> ModelBytes:
    """With ``present``, only the gradients that exist now are counted."""
    with torch._C.DisableTorchFunction():
        trained = {id(weight): weight for weight in _trained()}.values()
        seen: set[int] = set()
        weights = _stored([*_of_modules("_parameters", "_buffers"), *trained], device, seen)
        like = (
            [weight.grad for weight in trained if weight.grad is not None] if present else trained
        )
        gradients = sum(_local(each).nbytes for each in like if _is_on(each, device))
        return ModelBytes(weights, gradients, _stored(_optimizer_state(), device, seen))


def has_gradients() -> bool:
    """Going by the first few weights, since a script clears them all at once."""
    with torch._C.DisableTorchFunction():
        first = zip(range(4), _trained(), strict=False)
        return any(weight.grad is not None for _, weight in first)


def storage_of(tensor: torch.Tensor) -> tuple[int, int]:
    """What identifies the memory behind a tensor, and its bytes. Views share both."""
    if tensor.layout == torch.strided:
        try:
            storage = _local(tensor).untyped_storage()
            return storage._cdata, storage.nbytes()
        except RuntimeError as error:  # it has none, as under vmap
            if is_the_jobs(error):
                raise
    return 0, 0


def _local(tensor: Any) -> torch.Tensor:
    """This rank's shard of a DTensor."""
    shard: torch.Tensor = tensor._local_tensor if type(tensor).__name__ == "DTensor" else tensor
    return shard


def _is_on(tensor: torch.Tensor, device: torch.device) -> bool:
    place = tensor.device
    same = place.type == device.type and (place.index or 0) == (device.index or 0)
    return same and tensor.layout == torch.strided


def _stored(tensors: Iterable[torch.Tensor], device: torch.device, seen: set[int]) -> int:
    storages = dict(storage_of(tensor) for tensor in tensors if _is_on(tensor, device))
    total = sum(size for key, size in storages.items() if key not in seen)
    seen.update(storages)
    return total


def _of_modules(*kinds: str) -> Iterator[torch.Tensor]:
    waiting, seen = list(models), set()
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            own = vars(module)
            for kind in kinds:
                yield from (tensor for tensor in own[kind].values() if tensor is not None)
            waiting.extend(own["_modules"].values())


def _trained() -> Iterator[torch.Tensor]:
    groups = [group for each in optimizers for group in vars(each).get("param_groups", ())]
    weights = (weight for group in groups for weight in group["params"])
    for weight in weights if groups else _of_modules("_parameters"):
        if weight.requires_grad and weight.is_leaf:
            yield weight


def _optimizer_state() -> Iterator[torch.Tensor]:
    for optimizer in optimizers:
        for state in list(vars(optimizer).get("state", {}).values()):
            for value in state.values() if type(state) is dict else [state]:
                values = value if type(value) is list else [value]  # L-BFGS keeps a history
                yield from (each for each in values if isinstance(each, torch.Tensor))
