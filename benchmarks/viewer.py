"""What the screen costs: `steptop attach` on a pty, watching a made-up job in real time.

Each row is a real viewer process. The baseline, measured the same way, is a Textual app that
rewrites one line four times a second. Last, a viewer watches a real collector for a long run.

    python benchmarks/viewer.py [--seconds 10] [--size 120x40] [--steps 1000000]
"""

import argparse
import os
import pty
import select
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

import collector

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import story
from support.jobs import STEPTOP
from support.simulated import LiveJob

WARM_UP_S = 3
VIEWS = {"Overview": b"1", "Workers": b"2", "Timeline": b"4", "System": b"5", "Ranks": b"7"}
JOBS = (  # ranks, steps a second, views
    (1, 50, tuple(VIEWS)),
    (64, 10, ("Overview", "Ranks")),
)
HISTORY_STEPS = 300  # made before the viewer comes, so that the state has its full size
BASELINE = """
import time
from textual.app import App
from textual.widgets import Static
class Baseline(App):
    def compose(self): yield Static()
    def on_mount(self):
        self.set_interval(0.25, lambda: self.query_one(Static).update(str(time.time())))
Baseline().run()
"""


class Viewer:
    def __init__(self, command, size):
        self.master, slave = pty.openpty()
        terminal = {"TERM": "xterm-256color", "COLORTERM": "truecolor"}
        environment = {**os.environ, **terminal, "COLUMNS": size[0], "LINES": size[1]}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        self.process = psutil.Popen(command, env=environment, start_new_session=True, **streams)
        os.close(slave)

    def drain(self, seconds):
        """The bytes that it wrote in that time."""
        count, deadline = 0, time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if select.select([self.master], [], [], left)[0]:
                count += len(os.read(self.master, 65536))
        return count

    def answer_s(self, key):
        """From a key to the first bytes of its effect."""
        self.drain(0.15)
        began = time.monotonic()
        os.write(self.master, key)
        select.select([self.master], [], [], 10)
        return time.monotonic() - began

    def measure(self, seconds, advance):
        """Share of a core, resident MB, and kB written a second."""
        written = 0
        cpu_s, began = sum(self.process.cpu_times()[:2]), time.monotonic()
        for tick in range(1, round(seconds * 4) + 1):
            advance()
            written += self.drain(max(began + tick / 4 - time.monotonic(), 0.01))
        elapsed_s = time.monotonic() - began
        share = (sum(self.process.cpu_times()[:2]) - cpu_s) / elapsed_s
        return share, self.process.memory_info().rss / 1e6, written / elapsed_s / 1000

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)


class Story:
    """Takes the place of LiveJob's own simulation, after that has given the first tick."""

    def __init__(self, ranks, rate, seconds):
        length = HISTORY_STEPS + round(seconds * rate)
        ticks = story.story(
            ranks=ranks, step_us=10**6 // rate, length=length, epochs=1, fails=False
        )
        ticks[1].entries[:0] = ticks[0].entries[1:]  # its lines of code, without its RunInfo
        self.ticks = iter(ticks[1:])

    def tick(self):
        return next(self.ticks)


def print_row(name, figures, baseline, answer_s=None):
    share, megabytes, kilobytes = figures
    answer = "" if answer_s is None else f"{answer_s * 1000:.0f} ms"
    print(
        f"{name:<34}{share:>7.1%}{share / max(baseline[0], 1e-4):>7.1f}x"
        f"{megabytes:>6.0f} MB{megabytes / baseline[1]:>6.1f}x{kilobytes:>7.1f} kB/s{answer:>9}",
        flush=True,
    )


def measure_job(folder, ranks, rate, views, seconds, size, baseline):
    with LiveJob(folder / f"{ranks}.steptop") as job:
        job.simulation = Story(ranks, rate, (len(views) + 1) * (seconds + 3) + WARM_UP_S + 5)
        job.advance(4 * HISTORY_STEPS // rate + 12)
        viewer = Viewer([STEPTOP, "attach"], size)
        try:
            viewer.measure(WARM_UP_S, lambda: job.advance(1))
            for name, key in [*((name, VIEWS[name]) for name in views[::-1]), ("paused", b" ")]:
                answer_s = viewer.answer_s(key)
                viewer.measure(2, lambda: job.advance(1))
                figures = viewer.measure(seconds, lambda: job.advance(1))
                print_row(f"{ranks} x {rate} steps/s, {name}", figures, baseline, answer_s)
        finally:
            viewer.close()


def growth(steps, size):
    sizes = []
    with ExitStack() as stack:
        job = collector.Job(stack, 1, collector.FAST_STEPS_PER_S)
        viewer = stack.enter_context(closing(Viewer([STEPTOP, "attach"], size)))
        for goal in (steps // 10, steps // 4, steps // 2, steps):
            seconds = (goal - job.steps) / collector.FAST_STEPS_PER_S
            sizes.append(viewer.measure(seconds, job.catch_up)[1])
            both = f"{sizes[-1]:.1f} MB; the collector {job.megabytes:.1f} MB"
            print(f"after {job.steps:9,} steps: {both}", flush=True)
        job.end()
    return sizes[-1] / sizes[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=10, help="for each row")
    parser.add_argument("--size", default="120x40", help="of the terminal")
    parser.add_argument("--steps", type=int, default=1_000_000, help="for the test of memory")
    arguments = parser.parse_args()
    size = arguments.size.split("x")
    print(f"{'':<34}{'of a core':>15}{'memory':>16}{'written':>12}{'a key':>9}")
    viewer = Viewer([sys.executable, "-c", BASELINE], size)
    try:
        viewer.drain(WARM_UP_S)
        baseline = viewer.measure(arguments.seconds, lambda: None)
    finally:
        viewer.close()
    print_row("Textual, one changing line", baseline, baseline)
    with tempfile.TemporaryDirectory(prefix="st-", dir="/tmp") as folder:
        os.environ.update(STEPTOP_RUNTIME_DIR=folder, STEPTOP_DATA_DIR=f"{folder}/data")
        for ranks, rate, views in JOBS:
            measure_job(Path(folder), ranks, rate, views, arguments.seconds, size, baseline)
        grown = growth(arguments.steps, size)
    is_flat = grown < collector.MOST_GROWTH
    print("holds:" if is_flat else "FAILS:", f"flat memory ({grown:.3f}x)")
    return not is_flat


if __name__ == "__main__":
    sys.exit(main())
