"""What the collector process costs, fed real agent messages from simulated ranks.

python benchmarks/collector.py [--seconds 15] [--steps 1000000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import psutil
import zmq

from steptop.launch import start
from steptop.launch.cluster import Placement
from steptop.protocol import entries, marks, messages
from steptop.protocol.control import Leave
from steptop.system import paths

SEND_EVERY_S = 0.25
WARM_UP_S = 3.0
MOST_CORE_SHARE, MOST_MB, MOST_GROWTH = 0.03, 100, 1.10
FAST_STEPS_PER_S = 5000
FORWARD = marks.word(marks.FORWARD, 1 << 2 | marks.WEIGHTS | marks.LEARNING)
LOSS = marks.word(marks.FORWARD, 2 << 2 | marks.LEARNING)
# The boundaries of a plain step, each with the share of the step that has passed by then.
STEP = (
    (0.00, marks.word(marks.FETCH, 1)),
    (0.05, marks.word(marks.FETCHED, 32)),
    (0.07, FORWARD),
    (0.33, marks.word(marks.END, marks.FORWARD)),
    (0.34, LOSS),
    (0.36, marks.word(marks.END, marks.FORWARD)),
    (0.37, marks.BACKWARD),
    (0.85, marks.word(marks.END, marks.BACKWARD)),
    (0.86, marks.OPTIMIZER),
    (0.98, marks.word(marks.END, marks.OPTIMIZER)),
)


class Rank:
    """An agent's messages, under the pid of an idle process that the sensors can read."""

    def __init__(self, context, folder, rank, world_size, steps_per_s):
        self.steps = 0
        self._step_ns = int(1e9 / steps_per_s)
        self._process = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        self._socket = context.socket(zmq.DEALER)
        self._socket.connect(paths.agent_address(folder))
        self._at_ns = now = time.perf_counter_ns()
        notes = [
            messages.Identity(entries.RankInfo(rank, self._process.pid, world_size), True, now, []),
            entries.Site(1, "train.py", 10),
            messages.PassNote(1, now, 1, 1, "Images", entries.Loader(batch_size=32)),
        ]
        started = [now, marks.word(marks.START, 1), now, marks.word(marks.END, marks.START)]
        self._send(marks=started, notes=notes)

    def catch_up(self):
        stamps = []
        while self._at_ns + self._step_ns < time.perf_counter_ns():
            for share, word in STEP:
                stamps += (self._at_ns + int(share * self._step_ns), word)
            self._at_ns += self._step_ns
            self.steps += 1
            if len(stamps) + 2 * len(STEP) > messages.MAX_MARKS:
                break
        self._send(marks=stamps)

    def say_goodbye(self):
        self._send(marks=[self._at_ns, marks.FLUSH], notes=[messages.Goodbye()], flushed=True)

    def close(self):
        self._socket.close(linger=0)
        self._process.communicate()

    def _send(self, **fields):
        message = messages.Message(self._process.pid, self._at_ns, **fields)
        self._socket.send(msgspec.msgpack.encode(message))


class Job:
    def __init__(self, stack, ranks, steps_per_s):
        self._link = start.try_to_open_run(start.RunRequest("benchmark", []), print)
        self._link.join(os.getpid(), Placement())
        self._link.listen(print)
        self._link.wait_until_ready()
        self._collector = psutil.Process(self._link.run.collector_pid)
        context, folder = stack.enter_context(zmq.Context()), self._link.run.folder
        self._ranks = [
            stack.enter_context(closing(Rank(context, folder, rank, ranks, steps_per_s)))
            for rank in range(ranks)
        ]

    @property
    def steps(self):
        return sum(rank.steps for rank in self._ranks)

    @property
    def megabytes(self):
        return self._collector.memory_info().rss / 1e6

    def catch_up(self):
        for rank in self._ranks:
            rank.catch_up()

    def train(self, seconds):
        """The share of a core that the collector took meanwhile."""
        began, cpu_s = time.monotonic(), sum(self._collector.cpu_times()[:2])
        while (now := time.monotonic()) - began < seconds:
            self.catch_up()
            time.sleep(max(now + SEND_EVERY_S - time.monotonic(), 0))
        return (sum(self._collector.cpu_times()[:2]) - cpu_s) / (time.monotonic() - began)

    def end(self):
        """How many steps are missing from the report, and how long the collector still needed."""
        began = time.monotonic()
        for rank in self._ranks:
            rank.say_goodbye()
        self._link.send(Leave("finished"))
        recorded = self._link.wait_until_done(print).steps
        return self.steps - recorded, time.monotonic() - began


def steady(ranks, steps_per_s, seconds):
    with ExitStack() as stack:
        job = Job(stack, ranks, steps_per_s)
        job.train(WARM_UP_S)
        share, megabytes = job.train(seconds), job.megabytes
        dropped, behind_s = job.end()
    print(
        f"{ranks:2} ranks x {steps_per_s:4} steps/s: {share:5.1%} of a core, {megabytes:3.0f} MB, "
        f"{dropped} of {job.steps} steps dropped, done {behind_s:.2f} s after the job"
    )
    return share, megabytes, dropped


def growth(steps):
    sizes = []
    with ExitStack() as stack:
        job = Job(stack, 1, FAST_STEPS_PER_S)
        for goal in (steps // 10, steps // 4, steps // 2, steps):
            share = job.train((goal - job.steps) / FAST_STEPS_PER_S)
            sizes.append(job.megabytes)
            print(f"after {job.steps:9,} steps: {sizes[-1]:.1f} MB, {share:.1%} of a core")
        dropped, behind_s = job.end()
    print(f"at {FAST_STEPS_PER_S} steps/s: {dropped} dropped, done {behind_s:.2f} s after the job")
    return sizes[-1] / sizes[0], dropped


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for each steady load")
    parser.add_argument("--steps", type=int, default=1_000_000, help="for the test of memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ["STEPTOP_RUNTIME_DIR"] = folder
        os.environ["STEPTOP_DATA_DIR"] = str(Path(folder, "data"))
        steady(0, 0, options.seconds)
        share, megabytes, dropped = steady(1, 50, options.seconds)
        one, many = steady(1, 10, options.seconds), steady(64, 10, options.seconds)
        print(
            f"each further rank: {(many[0] - one[0]) / 63:.2%} of a core, "
            f"{(many[1] - one[1]) / 63:.2f} MB"
        )
        grown, dropped_fast = growth(options.steps)
    limits = {
        f"under {MOST_CORE_SHARE:.0%} of a core at 50 steps/s": share < MOST_CORE_SHARE,
        f"under {MOST_MB} MB at 50 steps/s": megabytes < MOST_MB,
        f"flat memory ({grown:.3f}x)": grown < MOST_GROWTH,
        "nothing dropped": not any((dropped, one[2], many[2], dropped_fast)),
    }
    for limit, holds in limits.items():
        print("holds:" if holds else "FAILS:", limit)
    return not all(limits.values())


if __name__ == "__main__":
    sys.exit(main())
