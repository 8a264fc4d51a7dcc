"""Loops and passes, with what is known of their batches."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

from steptop.protocol.entries import Loader, LoopInfo, PassBegan

MAX_WAITING = 65_536
LOOK_AHEAD = 2  # batches that a prefetching loader has read at its first step


@dataclass(eq=False)
class OpenLoop:
    info: LoopInfo
    steps: int = 0
    passes: int = 0  # over a loader
    rounds: int = 1  # the most rounds of training between two fetches
    has_model: bool = False
    learns: bool | None = None  # its steps use gradients; None until one has shown it
    trains: bool = False  # a step had a backward or an update
    explicit: bool = False  # the script ends its steps itself
    single_samples: bool = False  # its loader gives those, whatever their first dimension
    twin: OpenLoop | None = None  # evaluation on the loader that this trains on, or the reverse
    latest: OpenLoop | None = None  # of this line's loops, where it has served several models


@dataclass(eq=False)
class OpenPass:
    began: PassBegan
    loop: OpenLoop
    length: int | None = None
    by_hand: bool = False  # from an explicit iter()
    asked: int = 0  # fetches begun
    batches: int = 0
    samples: int = 0
    steps: int = 0
    waiting: deque[int] = field(default_factory=lambda: deque(maxlen=MAX_WAITING))  # their sizes
    depth: int = 0  # how many it had fetched before its first model call
    batch_first: bool = True
    assumes_sizes: bool = False  # a batch did not show its own
    threaded: bool = False  # another thread reads it
    ended: bool = False
    exhausted: bool = False
    replays: OpenPass | None = None  # the pass whose kept batches this one uses again

    @property
    def id(self) -> int:
        return self.began.id

    @property
    def loader(self) -> Loader:
        return self.began.loader or _NO_LOADER

    @property
    def has_batches(self) -> bool:
        return self.began.loader is not None or self.replays is not None

    @property
    def may_rebatch(self) -> bool:
        """A stream that makes its own batches is often cut anew after the loader."""
        return self.loader.iterable and self.loader.batch_size is None

    def may_be_kept(self, for_training: bool) -> bool:
        """Whether it looks read once for good: into a list, by ``cycle``, or for one batch."""
        is_list = self.exhausted and self.depth == self.batches > LOOK_AHEAD
        is_one = self.by_hand and self.asked == 1
        return self.loop.passes == 1 and (is_list or (for_training and (self.exhausted or is_one)))

    def add_batch(self, leading: int) -> None:
        """A leading dimension counts samples only if the first batch bears that out."""
        size = self.loader.batch_size
        if size and not self.batches:
            self.batch_first = leading == size or self.length == 1
        if size and not (self.batch_first and 0 < leading <= size):
            leading, self.assumes_sizes = size, True
        self.batches += 1
        self.samples += leading
        self.waiting.append(leading)

    def take_batch(self) -> int:
        """The size of its oldest batch, or 0. Kept batches come to the same sum each epoch."""
        if kept := self.replays:
            before, after = (kept.samples * n // kept.batches for n in (self.steps, self.steps + 1))
            return after - before
        if not self.waiting:
            return 0
        size = self.waiting.popleft()
        return 1 if self.loop.single_samples else size


_NO_LOADER = Loader()
