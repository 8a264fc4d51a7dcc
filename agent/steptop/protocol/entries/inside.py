"""Inside the model: its modules and its lines."""

from __future__ import annotations

from typing import Final, Literal

from steptop.protocol.entries.packed import Packed

# ModuleTime.waste
UNUSED: Final = 1  # backward computes gradients for its weights, and no optimizer has them
DENSE: Final = 2  # an embedding gets a gradient for every row, though a step uses few


class ModuleTime(Packed):
    """One module in one step. Times include its children, unless they are its ``own``."""

    model: str  # the class of the outermost module, numbered where a step has several
    name: str  # as in that module's named_modules()
    type: str
    forward_us: int = 0
    backward_us: int = 0
    own_forward_us: int = 0
    own_backward_us: int = 0
    calls: int = 0
    definition: int = 0  # site of its forward method
    caller: int = 0  # site
    weights: int = 0  # elements of its own parameters that get a gradient
    waste: int = 0
    slow_dtype: str | None = None  # it computes in a type that the device is slow at
    compiled: bool = False  # or scripted, so its children are not seen


class Unbatched(Packed):
    """An optimizer that updates its tensors one at a time, and why."""

    optimizer: str
    tensors: int
    why: Literal["setting", "groups", "class", "tensors"]


class Slices(Packed):
    """Many slices of one tensor. Backward makes a gradient of the whole tensor for each."""

    module: str  # the key of the module that took them; empty if none did
    count: int
    backward_us: int


class ModuleTimes(Packed, tag=43):
    """A closer look at one step, on the device's clock."""

    rank: int
    loop: int
    forward_us: int
    backward_us: int
    modules: list[ModuleTime]
    synchronized: bool = False  # the device was waited for at each module
    optimized: int = 0  # elements in all optimizers
    unbatched: Unbatched | None = None
    slices: list[Slices] = []


# SampledLine.doing
RUNS_CODE: Final = 0  # Python, another library, or tensor operations other than the next kind
COMPUTES: Final = 1  # a matrix product, a convolution or a function of torch.nn
SLEEPS: Final = 2
READS_BACK: Final = 3  # or copies, and so may wait for the device
CALLS_LAYER: Final = 4  # the time is in a library's module
AROUND: Final = 5  # another line has this time too, further in or out
IN_HOOK: Final = 6  # a library's hook on the model runs code or sleeps


class SampledLine(Packed):
    phase: str
    site: int  # 0 for time at no known line
    owner: int  # site of the forward method that it is in, or was called from
    doing: int
    ms: int  # that its samples stand for


class SampledLines(Packed, tag=44):
    """The stack samples in a loop's model phases since the last such entry."""

    rank: int
    loop: int
    lines: list[SampledLine]


class LineRuns(Packed, tag=45):
    """How often some lines inside the model ran in one step, by site."""

    rank: int
    loop: int
    runs: dict[int, int]


class GilHeld(Packed, tag=46):
    """The training thread waited for the GIL while another thread was at this line."""

    rank: int
    loop: int
    thread: str
    site: int
    lost_us: int


InsideEntry = ModuleTimes | SampledLines | LineRuns | GilHeld
