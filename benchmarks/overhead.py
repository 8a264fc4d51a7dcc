"""What the agent costs the job.

    python benchmarks/overhead.py peers          a tiny step under each tool, and the floor
    python benchmarks/overhead.py jobs [JOB ...] other loops and models under steptop
    python benchmarks/overhead.py memory         from 100,000 to 1,000,000 steps

A shared machine's speed drifts by half within seconds. So a bare and a watched process take turns
of about 50 ms, and all of each one's turns are added up, from its third step on. Each round has a
fresh pair. `peers` includes traceml-ai and py-spy if they are installed.
"""

import argparse
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

STEPTOP = str(Path(sys.executable).with_name("steptop"))
JOB = str(Path(__file__).with_name("overhead_job.py").resolve())
TRACEML = "from traceml_ai.launcher.cli import main; main()"
STARTS = {
    "steptop": [STEPTOP, "run", "--headless", "--record", "run.steptop", JOB],
    "TraceML": [sys.executable, "-c", TRACEML, "run", JOB, "--args"],
    "py-spy": ["py-spy", "record", "-o", "flames.svg", "--", sys.executable, JOB],
}
GOALS = {
    "reinforcement": 1.10,
    "epochs": 1.10,
    "modules": 1.05,
    "compiled_small": 1.02,
    "compiled": 1.02,
    "resnet": 1.01,
}
TINY_GOAL = 1.05
TURN_S = 0.05
FIRST_STEPS = 2  # they compile, and are not timed


class Job:
    def __init__(self, stack, name, tool):
        self._tool, self._steps = tool, 0
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pipes = [self._folder / "asked", self._folder / "answered"]
        for pipe in pipes:
            os.mkfifo(pipe)
        with (self._folder / "output").open("w") as output:
            self._process = subprocess.Popen(
                [*STARTS.get(tool, [sys.executable, JOB]), name, tool, *pipes],
                cwd=self._folder,
                stdout=output,
                stderr=output,
            )
        stack.callback(self._end)
        self._pipes = pipes

    def connect(self):
        self._asked, self._answered = self._pipes[0].open("w"), self._pipes[1].open()

    def take(self, steps):
        """The seconds that they took, and the process's memory after them."""
        self._steps += steps
        print(steps, file=self._asked, flush=True)
        if not (answer := self._answered.readline()):
            sys.exit(f"{self._tool} failed:\n{(self._folder / 'output').read_text()[-2000:]}")
        return tuple(map(float, answer.split()))

    def _end(self):
        self._asked.close()
        self._answered.close()
        self._process.wait()
        if self._tool == "steptop":
            command = [STEPTOP, "report", self._folder / "run.steptop", "--json"]
            loops = json.loads(subprocess.check_output(command))["ranks"][0]["loops"]
            if (seen := sum(loop["steps"] for loop in loops)) < self._steps:
                sys.exit(f"only {seen} of {self._steps} steps were recorded")


def one_round(name, tool, seconds):
    """The bare step's time, and how many times as long the other process took."""
    with ExitStack() as stack:
        pair = [Job(stack, name, "bare"), Job(stack, name, tool)]
        for job in pair:
            job.connect()
            job.take(FIRST_STEPS)
        totals, steps, count, end = [0.0, 0.0], 0, 1, time.monotonic() + seconds
        while time.monotonic() < end:
            for side in (0, 1, 1, 0):
                totals[side] += pair[side].take(count)[0]
            steps += 2 * count
            count = max(round(TURN_S * steps / totals[0]), 1)
    return totals[0] / steps, totals[1] / totals[0]


def row(label, name, tool, options):
    rounds = [one_round(name, tool, options.seconds) for _ in range(options.rounds)]
    steps_s, ratios = zip(*rounds, strict=True)
    ratio, spread = statistics.median(ratios), f"{min(ratios):.3f} to {max(ratios):.3f}"
    step_ms = statistics.median(steps_s) * 1e3
    print(f"| {label} | {step_ms:.2f} ms | {ratio:.3f} | {spread} |", flush=True)
    return ratio


def peers(options):
    tools = ["bare", "clock only", "steptop", "torch.profiler"]
    tools += ["TraceML"] if importlib.util.find_spec("traceml_ai") else []
    tools += ["py-spy"] if shutil.which("py-spy") else []
    print("| Tool | Bare step | Times as long | Range |\n|---|---|---|---|")
    ratios = {tool: row(tool, "tiny", tool, options) for tool in options.only or tools}
    return ratios.get("steptop", 1) <= TINY_GOAL


def jobs(options):
    print("| Job | Bare step | Times as long | Range |\n|---|---|---|---|")
    ratios = {name: row(name, name, "steptop", options) for name in options.only or GOALS}
    return all(ratio <= GOALS[name] for name, ratio in ratios.items())


def memory(options):
    with ExitStack() as stack:
        job = Job(stack, "tiny", "steptop")
        job.connect()
        early, late = job.take(options.steps // 10)[1], job.take(options.steps * 9 // 10)[1]
    print(f"The job's memory: {early / 1e6:.1f} MB after a tenth of the steps, {late / 1e6:.1f} MB")
    return late - early < 2e6


if __name__ == "__main__":
    parts = {part.__name__: part for part in (peers, jobs, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("only", nargs="*", help="these tools or jobs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10, help="of each round")
    parser.add_argument("--steps", type=int, default=1_000_000, help="for the test of memory")
    options = parser.parse_args()
    sys.exit(0 if parts[options.part](options) else "A goal is not met.")
