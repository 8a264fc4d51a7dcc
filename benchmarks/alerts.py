"""How soon a fault is told, and how often a healthy job is warned.

    python benchmarks/alerts.py delay [--rounds 3]
    python benchmarks/alerts.py healthy [--minutes 15] [--at-once 4]

`healthy` runs four kinds of job, each for that long. With more at once than there are free cores,
it is a trial on a busy machine.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

STEPTOP = str(Path(sys.executable).with_name("steptop"))
JOB = str(Path(__file__).with_name("alerts_job.py").resolve())
FAULTS = ("not-finite", "input-bound", "hang")
HEALTHY = ("dense", "convolution", "attention", "recurrent")
ALERT = re.compile(r"steptop: \[([\w-]+)\]")


def alerts(kind, seconds, stop_at=None):
    """Each alert's line and time, and what the job printed."""
    with tempfile.TemporaryDirectory() as folder:
        command = [STEPTOP, "run", "--headless", "--record", f"{folder}/run", JOB, kind, seconds]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([*map(str, command)], **pipes) as job:
            found = []
            for line in job.stderr:
                if alert := ALERT.match(line):
                    found.append((alert[1], time.time(), line))
                    if alert[1] == stop_at:
                        job.terminate()
            printed = job.stdout.read()
    if job.returncode and not stop_at:
        sys.exit(f"{kind} ended with {job.returncode}")
    return found, printed


def delay(options):
    print("| Fault | Seconds to its alert | Range |\n|---|---|---|")
    for fault in FAULTS:
        delays = []
        for _ in range(options.rounds):
            found, began = alerts(fault, 30, stop_at=fault)
            times = [at for rule, at, _ in found if rule == fault]
            delays.append(times[0] - float(began) if times else float("inf"))
        spread = f"{min(delays):.1f} to {max(delays):.1f}"
        print(f"| {fault} | {statistics.median(delays):.1f} | {spread} |", flush=True)


def healthy(options):
    with ThreadPoolExecutor(options.at_once) as pool:
        runs = list(pool.map(lambda kind: alerts(kind, options.minutes * 60)[0], HEALTHY))
    for kind, found in zip(HEALTHY, runs, strict=True):
        print(f"{kind}: {len(found)} alerts", *(line.strip() for *_, line in found), sep="\n  ")
    print(f"{sum(map(len, runs))} in {options.minutes * len(HEALTHY):g} minutes of healthy jobs")
    return any(runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=("delay", "healthy"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=15)
    parser.add_argument("--at-once", type=int, default=len(HEALTHY))
    options = parser.parse_args()
    sys.exit({"delay": delay, "healthy": healthy}[options.part](options))
