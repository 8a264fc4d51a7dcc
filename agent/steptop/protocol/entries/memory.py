"""What holds the memory, and errors for lack of it."""

from __future__ import annotations

from typing import Literal

from steptop.protocol.entries.packed import Packed


class MemoryParts(Packed):
    """What held the memory at one moment, in bytes."""

    weights: int = 0  # with buffers
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    other: int = 0


class StepMemory(Packed):
    """A step's peak on the device. It is ``exact`` if torch's peak counter rose to it."""

    peak: int
    phase: str
    exact: bool
    parts: MemoryParts
    phases: dict[str, int] = {}  # the peak of each
    batch_bytes: int = 0  # the most that was neither weights, gradients nor optimizer state
    whole_gradients: int = 0  # their size when all exist, which may not be at the peak


class DeviceMemory(Packed, tag=18):
    """As torch's allocator sees it, in bytes. ``reserved`` is the driver's figure on MPS."""

    rank: int
    allocated: int | None = None  # the least in the latest step
    reserved: int | None = None
    limit: int | None = None
    peak: int | None = None  # of the run, by torch's counter
    step: StepMemory | None = None  # the highest since the last entry


MemoryPlace = Literal["device", "host", "shared"]


class OutOfMemory(Packed, tag=55):
    """An error for lack of memory. A later entry of the same ``number`` knows more about it."""

    rank: int
    at_us: int
    number: int  # from 1, in its process
    place: MemoryPlace
    message: str  # with the exception's type
    phase: str
    site: int = 0
    shape: list[int] | None = None  # of the batch
    usual_shape: list[int] | None = None
    parts: MemoryParts | None = None
    limit: int | None = None
    grad_enabled: bool = False
    largest: str | None = None  # the variable that held most, besides the model
    largest_bytes: int = 0
    worker: int | None = None  # it lost a batch, and the training process knows nothing of it


class Holder(Packed, tag=56):
    """A variable that grew along with the memory, at each of three looks or more."""

    rank: int
    at_us: int
    name: str  # as the script would write it
    kind: str  # its type's name
    on_device: bool = False
    site: int = 0  # the line that adds to it
    items: int | None = None
    nbytes: int | None = None  # an estimate; unknown for a graph
    graph: bool = False  # its tensors are attached to autograd's graph
    pinned: bool = False
    capacity: int | None = None  # the most items that it takes
    by_index: bool = False  # a dataset's dictionary, with whole numbers as keys
    grown: int = 0  # by how much the memory rose meanwhile
    over_us: int = 0  # in that time
    worker: int | None = None
