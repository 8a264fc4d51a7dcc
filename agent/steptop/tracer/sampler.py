"""Samples the training thread's stack, on the agent's thread.

A sample needs the GIL, and Python takes that from a busy thread only after its switch interval of
5 ms. Most loops let go of it much sooner, in the next torch call, and that call would be blamed for
the Python before it. Such a sample names no line. Where they are common, the interval is shortened
for the moments before each sample, which then comes on time.
"""

from __future__ import annotations

import os
import random
import resource
import sys
from _thread import LockType
from collections.abc import Callable
from time import perf_counter_ns
from typing import NamedTuple

from steptop.protocol.entries import (
    COLLECTIVE,
    COPY,
    IMPORTING,
    IN_FORWARD,
    PLAIN,
    QUEUED,
    READBACK,
    WAITING,
)
from steptop.protocol.messages import MAYBE_READBACK, PAUSED, TAKING
from steptop.system import threads
from steptop.tracer import stacks
from steptop.tracer.call_classifier import COLLECTS, kind_of_call
from steptop.tracer.collective_calls import in_collective
from steptop.tracer.core import tracer
from steptop.tracer.sample_pace import EVERY_S, SamplePace
from steptop.tracer.setup_sampler import is_import
from steptop.tracer.sites import Sites
from steptop.tracer.stacks import Position

Sample = tuple[int, int, int]  # time, the user's line, and the kind of call

LATE_NS = 200_000
OFTEN_LATE = 0.1  # of the latest samples
NOT_MODELS = (
    "torchvision.transforms", "torchaudio.transforms", "kornia.augmentation", "torchmetrics",
)  # fmt: skip

_SHORT_INTERVAL_US = 3
_LONGEST_LEAD_S = 0.02
_NOT_MODELS_FOLDERS = [f"/{name.replace('.', '/')}/" for name in NOT_MODELS]
_DEBUGGER_WAITS = frozenset({"interaction", "do_wait_suspend", "_do_wait_suspend"})
_DECISIVE = frozenset({COPY, QUEUED, READBACK, PAUSED, TAKING})
_DEEPEST_CALL = 12  # frames below the user's that are read for the kind of call


class Taken(NamedTuple):
    """A sample, before its source is read."""

    due_ns: int
    at_ns: int
    misplaced: bool  # it came at the next torch call, and not where the thread was when it was due
    positions: list[Position]
    stands_for_ms: int
    waited_ns: int  # for the GIL


class Sampler:
    def __init__(
        self, sites: Sites, thread: Callable[[], int] = lambda: tracer.training_thread
    ) -> None:
        self.after_sample: list[Callable[[Taken], None]] = []  # called at once, so keep them short
        self._thread = thread
        self.collected_at: int | None = None  # the site of a gc.collect() that a sample met
        self._sites = sites
        self._random = random.Random()  # the script's own generator is not ours to draw from
        self._taken: list[Taken] = []
        self._late_share = self._slack_s = 0.0
        self.pace = SamplePace()

    def wait(self, bell: LockType) -> bool:
        """Waits until a sample is due, and takes it. True if the bell rang first."""
        # At uneven times, so that it cannot fall in step with the loop.
        spread, interval_s = 0.5 + self._random.random(), _scripts_interval_s()
        if self._late_share > OFTEN_LATE and not self._would_disturb():
            return self._wait_closely(bell, self.pace.take_close_one(), spread, interval_s)
        wait_s = (every_s := self.pace.every_s) * spread
        due_ns, blocks = perf_counter_ns() + int(wait_s * 1e9), _times_blocked()
        rang, at_ns, positions = threads.wait(
            threads.call(bell.acquire, True, wait_s), *_sampling(self._thread())
        )
        if not rang:
            late = self._was_late(due_ns, at_ns, blocks)
            misplaced = late and at_ns - due_ns < interval_s * 1e9
            self._keep(due_ns if late else at_ns, at_ns, misplaced, positions, every_s)
        return bool(rang)

    def forget(self) -> None:
        """For a sampler that only serves its callbacks."""
        self._taken.clear()

    def samples(self) -> list[Sample]:
        """Those since the last call. Source is read only now, in one go."""
        taken, self._taken, samples = self._taken, [], []
        paused = self._paused_in_hook(taken)
        for due_ns, at_ns, misplaced, positions, _, _ in taken:
            if not positions:
                continue
            site, kind = (0, PAUSED) if paused else classify(positions, self._sites)
            if kind == COLLECTS:
                self.collected_at, kind = site, PLAIN
            if misplaced and kind not in (PAUSED, TAKING):
                samples.append((due_ns, 0, PLAIN))
                continue
            if at_ns - due_ns > EVERY_S * 1e9 / 2:  # one call held the GIL all that time
                samples.append((due_ns, site, kind))
            samples.append((at_ns, site, kind))
        return samples

    def _paused_in_hook(self, taken: list[Taken]) -> bool:
        """Whether backward stood still all this time, for a debugger on autograd's own thread."""
        if not taken or any(one.positions[:1] != taken[0].positions[:1] for one in taken):
            return False
        positions = stacks.with_hooks(taken[-1].positions)
        return (
            positions is not taken[-1].positions and classify(positions, self._sites)[1] == PAUSED
        )

    def _wait_closely(
        self, bell: LockType, every_s: float, spread: float, interval_s: float
    ) -> bool:
        """Wakes early enough to have the GIL, and so to shorten the interval, before it is due."""
        wait_s = every_s * spread
        due_ns, blocks = perf_counter_ns() + int(wait_s * 1e9), _times_blocked()
        lead_s = min(1.2 * interval_s + self._slack_s, _LONGEST_LEAD_S)
        rang, at_ns, positions = threads.wait(
            threads.call(bell.acquire, True, max(wait_s - lead_s, 0)), *_sampling(self._thread())
        )
        if rang:
            return True
        self._was_late(due_ns - int(lead_s * 1e9), at_ns, blocks)
        # On busy cores it wakes late, and would be sampled where the GIL is let go after all.
        missed = at_ns >= due_ns
        self._slack_s = min(self._slack_s + interval_s, lead_s) if missed else 0.98 * self._slack_s
        if not missed:
            restore = threads.call(sys.setswitchinterval, _exactly(_scripts_interval_s()))
            sys.setswitchinterval(_exactly(_SHORT_INTERVAL_US / 1e6))
            rang, at_ns, positions, set_meanwhile_s, _ = threads.wait(
                threads.call(bell.acquire, True, max(due_ns - perf_counter_ns(), 0) / 1e9),
                *_sampling(self._thread()),
                threads.call(sys.getswitchinterval),
                restore,
            )
            if not _is_short(set_meanwhile_s):
                sys.setswitchinterval(_exactly(set_meanwhile_s))
        self._keep(min(due_ns, at_ns), at_ns, False, positions, every_s)
        return bool(rang)

    def _keep(
        self, due_ns: int, at_ns: int, misplaced: bool, positions: list[Position], every_s: float
    ) -> None:
        waited_ns = at_ns - due_ns
        stands_for_ms = round(every_s * 1e3 + waited_ns / 1e6)
        taken = Taken(due_ns, at_ns, misplaced, positions, stands_for_ms, waited_ns)
        self._taken.append(taken)
        for callback in self.after_sample:
            callback(taken)

    def _was_late(self, due_ns: int, at_ns: int, blocks: int | None) -> bool:
        """Whether it waited for the GIL while the script's own code ran."""
        blocks_now = _times_blocked()
        waited = blocks is None or blocks_now is None or blocks_now - blocks > 1
        late = waited and at_ns - due_ns > LATE_NS
        self._late_share += OFTEN_LATE * (late - self._late_share)
        return late

    def _would_disturb(self) -> bool:
        """The script's own threads would take turns differently, and might meet a race."""
        own = self._thread()
        others = stacks.other_threads(but=own)
        return any(not each.daemon for each in others) or others_run_users_code(self._sites, own)


def classify(positions: list[Position], sites: Sites) -> tuple[int, int]:
    """The user's line, or that of a library that runs the loop under it, and the kind of call."""
    calls, site, found, in_forward = [], 0, False, False
    for code, offset, line in positions:
        path = code.co_filename
        if code.co_name in _DEBUGGER_WAITS and "db" in path.replace("pydevd", "db"):
            return 0, PAUSED
        if code.co_name == "forward":  # the outermost decides
            in_forward = not any(folder in path for folder in _NOT_MODELS_FOLDERS)
        if not found:
            if is_import(path):
                return 0, IMPORTING
            calls.append((code, max(offset, 0), line or 0))
            if found := sites.is_users(path):
                site = sites.at(path, line or 0, code.co_name)
    users_site = site
    for code, _, line in calls if sites.loops else ():
        if (code.co_filename, code.co_name) in sites.loops:
            site = sites.at(code.co_filename, line, code.co_name, caller=site)
            break
    if in_collective(calls, site):
        return site, COLLECTIVE
    kinds = [kind_of_call(*call) for call in calls[:_DEEPEST_CALL]]
    for (code, _, line), kind in zip(calls, kinds, strict=False):
        if kind == READBACK and code.co_filename.endswith("grad_scaler.py"):  # it has its own cure
            return sites.at(code.co_filename, line, code.co_name, caller=users_site), kind
    outermost = kind_of_call(*calls[-1])
    for kind in (outermost, *reversed(kinds)):
        if kind in _DECISIVE:
            return site, kind
    if COLLECTS in kinds:  # also where a library has a callback in it, as JAX does
        return site, COLLECTS
    if in_forward:
        return site, IN_FORWARD
    if MAYBE_READBACK in (outermost, kinds[0]):
        return site, MAYBE_READBACK
    return site, WAITING if kinds[0] == WAITING else PLAIN


def others_run_users_code(sites: Sites, but: int = 0) -> bool:
    """Whether a thread besides that one, or the training thread, is in the user's code."""
    others = stacks.other_threads(but=but or tracer.training_thread)
    positions = (position for thread in others for position in stacks.read(thread.ident or 0))
    return any(sites.is_users(code.co_filename) for code, _, _ in positions)


def _sampling(thread: int) -> tuple[threads.Call, threads.Call]:
    return threads.call(perf_counter_ns), stacks.reading(thread)


def _times_blocked() -> int | None:
    """Of this thread. It tells a wait for the GIL from a wait for a core. Linux only."""
    if hasattr(resource, "RUSAGE_THREAD"):
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return None


_interval_s = sys.getswitchinterval()


def _scripts_interval_s() -> float:
    """Also puts it back, for a child forked, or a script that saved it, while it was short."""
    global _interval_s
    if _is_short(sys.getswitchinterval()):
        sys.setswitchinterval(_exactly(_interval_s))
    _interval_s = sys.getswitchinterval()
    return _interval_s


def _is_short(interval_s: float) -> bool:
    return round(interval_s * 1e6) == _SHORT_INTERVAL_US


def _exactly(interval_s: float) -> float:
    return interval_s + 5e-7  # Python rounds it down to microseconds


os.register_at_fork(after_in_child=_scripts_interval_s)
