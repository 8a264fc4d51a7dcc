"""A recording's size, and what opening it and seeking in it cost.

Sizes come from real runs. The long recording repeats the ticks of one of them; frames are
compressed one by one, so repeating gains nothing.

    python benchmarks/recording.py [--seconds 12] [--steps 1000000] [--without-keyframes]
"""

import argparse
import multiprocessing
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from steptop.model.fold import fold
from steptop.model.state import HostState
from steptop.protocol import entries as e
from steptop.protocol import phases
from steptop.protocol.codec import pack_ticks, unpack_ticks
from steptop.recording import Reader, Writer, frames
from steptop.replay import ticks
from steptop.replay.replica import steps_of
from steptop_tui.sources import open_source

STEPTOP = Path(sys.executable).with_name("steptop")
JOB = Path(__file__).with_name("recording_job.py")
RUNS = {  # the limit is for 50 steps a second, at which a million take under six hours
    "CPU, 50 steps/s": ["--rate", "50"],
    "CPU, 2 workers, 50 steps/s": ["--rate", "50", "--workers", "2"],
    "simulated device, 2 workers, 50 steps/s": ["--device", "sim", "--workers", "2"],
    "CPU, 2 workers, 5 steps/s": ["--rate", "5", "--workers", "2"],
}
REPEATED = "simulated device, 2 workers, 50 steps/s"
ASIDE = (e.Output, e.SystemReading, e.DriverReading, e.DeviceMemory)
MOST_BYTES, MOST_OPEN_S, MOST_SEEK_S, MOST_MB = 60, 2.0, 0.3, 200
SEEKS = 40


def real_ticks(folder, arguments, seconds):
    """The ticks before the loop is under way, and those of its steady part."""
    path = Path(tempfile.mkdtemp(dir=folder), "run.steptop")
    command = [STEPTOP, "run", "--headless", "--record", path, JOB, "--seconds", str(seconds)]
    subprocess.run([*command, *arguments], check=True, capture_output=True)
    every = list(ticks(path))
    stepping = [n for n, tick in enumerate(every) if count_steps([tick])]
    return every[: stepping[2]], every[stepping[2] : stepping[-2]]


def count_steps(some):
    return sum(isinstance(one, e.Stretch) and one.step for tick in some for one in tick.entries)


def without_sensors(tick):
    return replace(tick, entries=[one for one in tick.entries if not isinstance(one, ASIDE)])


def repeated(opening, steady, steps):
    """Each round is a pass of its own, later by the length of one."""
    yield from opening
    began = next(one for tick in opening for one in tick.entries if isinstance(one, e.PassBegan))
    length_us = steady[-1].at_us - opening[-1].at_us
    packed = pack_ticks(steady, compact=False)
    for n in range(-(-steps // count_steps(steady))):
        for tick in unpack_ticks(packed):
            if n and tick.seq == steady[0].seq:
                tick.entries.insert(0, replace(began))
            tick.seq += n * len(steady)
            shift(tick, n * length_us, began.id + n)
            yield tick


def shift(part, by_us, pass_id):
    if isinstance(part, e.Span):
        part.ref = pass_id if part.phase in phases.LOADER else part.ref
        return
    for name in part.__struct_fields__:
        value = getattr(part, name)
        if name in ("at_us", "start_us", "since_us") and value is not None:
            setattr(part, name, value + by_us)
        elif name == "pass_id" or (name == "id" and isinstance(part, e.PassBegan)):
            setattr(part, name, pass_id)
        elif name in ("entries", "spans", "listed", "workers"):
            for one in value:
                shift(one, by_us, pass_id)


def write(path, some):
    """Returns the number of steps."""
    writer, state = Writer(path), HostState()
    for tick in some:
        fold(state, tick)
        writer.append(tick, state)
    assert writer.close(60)
    return steps_of(state)


def bytes_a_step(folder, opening, steady):
    """Over enough rounds for the keyframes to take their share."""
    path = Path(tempfile.mkdtemp(dir=folder), "sized.steptop")
    steps = write(path, repeated(opening, steady, 20_000))
    return path.stat().st_size / steps


def open_and_seek(path):
    """In a process of its own, so that the memory is the reader's alone."""
    began, chance = time.perf_counter(), random.Random(0)
    with closing(open_source([str(path)])) as source:
        last = source.latest()
        open_s, times_s = time.perf_counter() - began, {}
        for seek, end in ((source.at, last.end_us), (source.at_step, last.last_step)):
            for _ in range(SEEKS):
                began = time.perf_counter()
                seek(chance.randrange(end))
                times_s.setdefault(seek.__name__, []).append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return open_s, times_s, peak / (1e6 if sys.platform == "darwin" else 1e3)


def measure_reading(label, path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        open_s, times_s, megabytes = pool.apply(open_and_seek, [path])
    print(f"{label}: opens in {open_s:.2f} s, {megabytes:.0f} MB at most")
    for name, kind in (("at", "a time"), ("at_step", "a step")):
        middle_s, worst_s = statistics.median(times_s[name]), max(times_s[name])
        print(f"  a seek to {kind}: median {middle_s:.3f} s, worst of {SEEKS} {worst_s:.3f} s")
    return open_s, max(map(max, times_s.values())), megabytes


def strip_keyframes(path):
    bare = path.with_name("bare.steptop")
    with Reader(path) as reader, bare.open("wb") as file:
        file.write(frames.FILE_HEADER)
        for one in reader.frames():
            if one.kind != frames.KEYFRAME:
                file.write(frames.frame(one.kind, one.at_us, one.payload))
    return bare


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=12, help="of each real run")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--without-keyframes", action="store_true", help="as of an older release")
    options, limits = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: real_ticks(folder, job, options.seconds) for name, job in RUNS.items()}
        print(f"{'bytes a step':42}{'recording':>10}{'with sensors':>14}{'MessagePack':>13}")
        for name, (opening, steady) in runs.items():
            bare = [*map(without_sensors, steady)]
            size, whole = (bytes_a_step(folder, opening, some) for some in (bare, steady))
            plain = len(pack_ticks(bare, compact=False)) / count_steps(bare)
            print(f"{name:42}{size:10.1f}{whole:14.1f}{plain:13.1f}")
            if "50 steps/s" in name:
                limits[f"at most {MOST_BYTES} bytes a step ({name})"] = size <= MOST_BYTES
        path = Path(folder, "long.steptop")
        steps = write(path, repeated(*runs[REPEATED], options.steps))
        label = f"{steps:,} steps, {path.stat().st_size / 1e6:.1f} MB"
        open_s, seek_s, megabytes = measure_reading(label, path)
        if options.without_keyframes:
            measure_reading("the same without keyframes", strip_keyframes(path))
    limits[f"opens in under {MOST_OPEN_S} s"] = open_s < MOST_OPEN_S
    limits[f"seeks in under {MOST_SEEK_S} s"] = seek_s < MOST_SEEK_S
    limits[f"needs under {MOST_MB} MB"] = megabytes < MOST_MB
    for limit, holds in limits.items():
        print("holds:" if holds else "FAILS:", limit)
    return not all(limits.values())


if __name__ == "__main__":
    sys.exit(main())
