"""Learns the device from the script's own tensors, and gives it the clock that suits it."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter_ns
from typing import Any

import torch

from steptop.debug_log import log
from steptop.protocol.entries import RankInfo
from steptop.protocol.messages import Message
from steptop.system.weak import WeakTable
from steptop.tracer import mps
from steptop.tracer.clocks.base import Clock, OnValues
from steptop.tracer.clocks.events import EventClock
from steptop.tracer.clocks.sampled import SampledClock
from steptop.tracer.core import error_line, for_the_job, is_the_jobs, tolerating, tracer
from steptop.tracer.driver_utilization import UtilizationReader
from steptop.tracer.logged import LoggedValues
from steptop.tracer.memory.device import LAST_MARKS, MemoryReader
from steptop.tracer.probes import mps_fallback

CAPTURE_WAIT_S = 1.0
NOT_ASYNCHRONOUS = ("cpu", "meta")

# Never freed: after a fork, or once the driver has failed, freeing an event can abort the process.
_retired: list[Clock] = []
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_retired))  # not even as the interpreter exits


class Devices:
    def __init__(self, info: RankInfo) -> None:
        self._info = info
        self._device: torch.device | None = None
        self._backend: Any = None
        self._clock: Clock | None = None
        self.memory: MemoryReader | None = None
        self.captures = WeakTable[bool]()  # the graphs that any thread is capturing
        self.after_mark: Callable[[int], None] | None = None  # for a closer look
        self.in_use = threading.RLock()  # held around calls that would break a capture
        self._driver: UtilizationReader | None = None
        self._logged = LoggedValues()
        self._fetches_launch = False

    @property
    def device(self) -> torch.device | None:
        return self._device

    @property
    def backend(self) -> Any:
        return self._backend

    @property
    def timing(self) -> str:
        return self._info.timing

    def saw(self, devices: Iterable[torch.device]) -> None:
        """The first accelerator is timed. Any further one makes the figures partial."""
        self._info.threads = torch.get_num_threads()  # each thread has its own, so not the sender
        for device in devices:
            if device.type in NOT_ASYNCHRONOUS:
                continue
            device = torch.device(device.type, device.index or 0)  # mps is mps:0
            if self._device is None:
                self._adopt(device)
            elif device != self._device and str(device) not in self._info.other_devices:
                self._info.other_devices = [*self._info.other_devices, str(device)]

    def saw_batch_on_device(self) -> None:
        """So its loader may launch work, and the end of a fetch is a boundary to time."""
        self._fetches_launch = True
        if self._clock:
            self._clock.fetches_launch = True

    def log(self, name: str, at_ns: int, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            if value.numel() != 1:
                raise ValueError(f"it has {value.numel()} elements")
            if value.device.type != "cpu":
                self.saw([value.device])
                own = self._device == torch.device(value.device.type, value.device.index or 0)
                if self._clock and own and tracer.is_training_thread():
                    with self.in_use:
                        self._clock.log(name, at_ns, value)
                else:
                    tracer.tell(
                        f"steptop.log() leaves out {name}: reading it would wait for a device or "
                        "thread that is not timed. Log its .item() instead."
                    )
                return
            value = value.detach()
        self._logged.add(name, at_ns, float(value))

    def can_fetch(self, device: torch.device) -> bool:
        own = self._device == torch.device(device.type, device.index or 0)
        return own and self._clock is not None and not self.is_capturing()

    def fetch(self, scalars: list[torch.Tensor], deliver: OnValues) -> None:
        """Reads them in one copy, and with no wait."""
        if clock := self._clock:
            with tolerating(RuntimeError):
                clock.fetch(torch.stack(scalars), deliver)

    def catch_up(self, deadline_s: float) -> None:
        if self._clock:
            self._safely(self._clock.catch_up, deadline_s)

    def fill(self, message: Message) -> None:
        if self._driver:
            self._driver.poll()
        if clock := self._clock:
            message.unread_ns = clock.unread_ns  # first: a reading may be added meanwhile
            message.readings = [clock.readings.popleft() for _ in range(len(clock.readings))]
        tracer.notes.extend(self._logged.take())
        if self._logged.overflow.dropped or (clock and clock.overflow.dropped):
            tracer.tell(
                "steptop.log() was given values faster than they can be read, so some were "
                "left out of the counts and means. The lowest, the highest and NaN are kept."
            )

    def retire(self) -> None:
        if self._clock:
            _retired.append(self._clock)
        self._clock = None
        tracer.route_marks(stamp=None)

    @property
    def marks_without_waiting(self) -> bool:
        """Where a mark may synchronize, only the training thread may make one."""
        return self._info.timing != "sampled"

    @contextmanager
    def unsampled(self) -> Iterator[None]:
        """For a step with waits of our own. As a sample, it would say that the device keeps up."""
        if not isinstance(clock := self._clock, SampledClock):
            yield
            return
        clock.paused = True
        try:
            yield
        finally:
            clock.paused = False

    def is_capturing(self) -> bool:
        """torch tells only of the caller's own stream, but a query breaks any thread's capture."""
        return bool(self.captures or getattr(self._backend, "is_current_stream_capturing", bool)())

    def begin_capture(self, graph: object) -> None:
        """Returns once the training thread has left any call that began before."""
        self.captures[graph] = True
        if self.in_use.acquire(timeout=CAPTURE_WAIT_S):
            self.in_use.release()

    @property
    def event_clock(self) -> EventClock | None:
        return self._clock if isinstance(self._clock, EventClock) else None

    def _adopt(self, device: torch.device) -> None:
        backend = getattr(torch, device.type, None)
        if not getattr(backend, "is_initialized", lambda: True)():
            return  # a fake tensor: the script has not touched the device
        if getattr(backend, "is_current_stream_capturing", bool)():
            return
        info, stamps, report = self._info, tracer.marks, self._logged.add
        self._device, self._backend = device, backend
        self.memory = MemoryReader(device, self._ask)
        if device.type == "mps":  # its events can hang
            mps_fallback.listen()
            is_shared = mps.ThreadGuard(info).is_shared
            self._clock = SampledClock(
                torch.mps.synchronize, is_shared, stamps, report, for_the_job
            )
        elif _has_timed_events(backend):
            self._clock = EventClock(backend, device, stamps, report, self.is_capturing)
        elif backend is not None and hasattr(backend, "synchronize"):
            synchronize = partial(backend.synchronize, device)
            self._clock = SampledClock(synchronize, bool, stamps, report, for_the_job)
        is_nvidia = device.type == "cuda" and not torch.version.hip  # the collector has NVML
        if not is_nvidia and (utilization := getattr(backend, "utilization", None)):
            self._driver = UtilizationReader(partial(utilization, device))
        if device.type == "cuda" and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            info.launches_block = True
            tracer.tell("CUDA_LAUNCH_BLOCKING=1 is set, so Python waits for every operation.")
        info.device_name = self._ask("get_device_name", device)
        if device.type == "mps":
            with tolerating(AttributeError, RuntimeError):  # older torch cannot say
                info.device_name = torch.backends.mps.get_name()
        uuid = getattr(self._ask("get_device_properties", device), "uuid", None)
        info.device_uuid = None if uuid is None else str(uuid)
        info.device, info.timing = str(device), self._clock.timing if self._clock else "untimed"
        if self._clock:
            self._clock.fetches_launch = self._fetches_launch
            tracer.route_marks(stamp=self._mark)

    def _mark(self, word: int) -> None:
        if clock := self._clock:
            self._safely(clock.mark, word)
            memory, now_ns = self.memory, perf_counter_ns()
            for stamped_ns in tracer.marks[-2:-1]:
                tracer.own_ns += now_ns - stamped_ns
            if memory and (now_ns >= memory.due_ns or word in LAST_MARKS):
                self._read_memory(memory, word)
            if self.after_mark:
                self.after_mark(word)

    def _safely(self, function: Callable[[Any], None], argument: object) -> None:
        try:
            with self.in_use:
                function(argument)
        except Exception as error:
            if is_the_jobs(error):
                raise
            log.exception("the device is no longer timed")
            why = f"{type(error).__name__}: {error}"
            self._info.probes_off = {**self._info.probes_off, "device": why.splitlines()[0]}
            self._info.timing = "untimed"
            self.retire()

    def _read_memory(self, memory: MemoryReader, word: int) -> None:
        """An allocator that keeps no figures, such as RMM, costs only them."""
        try:
            memory.mark(word)
        except Exception as error:
            if is_the_jobs(error):
                raise
            log.exception("the device's memory is no longer read")
            self._info.probes_off = {**self._info.probes_off, "device memory": error_line(error)}
            self.memory = None

    def _ask(self, name: str, *args: object) -> Any:
        with tolerating(AttributeError, TypeError, NotImplementedError):
            return getattr(self._backend, name)(*args) if hasattr(self._backend, name) else None
        return None


def _has_timed_events(backend: Any) -> bool:
    with tolerating(AttributeError, TypeError, RuntimeError):
        return hasattr(backend.Event(enable_timing=True), "elapsed_time")
    return False
