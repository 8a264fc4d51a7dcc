"""Is steptop's advice right? Applies it to real jobs, and compares.

    python benchmarks/advice.py [--part predict|tune] [WORKLOAD ...]

predict  Runs each job under `steptop run`, applies each change that has a predicted speed-up, and
         runs it again in the same way.
tune     Runs `steptop tune`, applies its choice, and holds that against a sweep in which the whole
         job runs once for each setting. The least of many noisy times is a lucky one, so the
         tuner's choice and the sweep's best then run anew in turn, and their medians count.

It needs a quiet machine. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from advice_workloads import WORKLOADS

JOB = str(Path(__file__).with_name("advice_job.py"))
STEPTOP = [sys.executable, "-m", "steptop_tui"]

MEDIAN_ERROR, WORST_ERROR = 0.10, 0.25
SHORTFALL, TIME_SHARE = 0.05, 1 / 3
REMATCHES = 3


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout


def job_s(name, changes, launcher=(sys.executable,)):
    return float(output(*launcher, JOB, name, json.dumps(changes)))


def watched(name, changes):
    """The job's seconds by its own clock, and steptop's findings."""
    with tempfile.TemporaryDirectory() as folder:
        recording = f"{folder}/run.steptop"
        seconds = job_s(name, changes, [*STEPTOP, "run", "--headless", "--record", recording])
        return seconds, json.loads(output(*STEPTOP, "report", recording, "--json"))["findings"]


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def described(changes):
    return ", ".join(f"{key}={value}" for key, value in changes.items()) or "none"


def verdict(held, text):
    print(f"\n{'Holds' if held else 'MISSED'}: {text}")
    return held


def predict(names):
    heading("workload", "finding", "change", "predicted", "measured", "error")
    errors, slower, unapplied, unfound = [], 0, 0, 0
    for name in names:
        before_s, findings = watched(name, {})
        applied = []
        advised = [finding for finding in findings if finding["predicted_speedup"]]
        unfound += len(set(WORKLOADS[name].faults) - {finding["rule"] for finding in advised})
        if not advised:
            row(name, ", ".join(f["rule"] for f in findings) or "none", "no figure", "-", "-", "-")
        for finding in advised:
            rule, predicted = finding["rule"], finding["predicted_speedup"]
            in_code = rule in WORKLOADS[name].faults
            changes = {"fix": rule} if in_code else finding["evidence"].get("settings")
            if not changes:
                unapplied += 1
                row(name, rule, "cannot be applied here", f"{predicted:.2f}x", "-", "-")
                continue
            if (changes, predicted) in applied:
                continue
            applied.append((changes, predicted))
            measured = before_s / watched(name, changes)[0]
            errors.append(abs(predicted / measured - 1))
            slower += measured < 1
            figures = f"{predicted:.2f}x", f"{measured:.2f}x", f"{predicted / measured - 1:+.0%}"
            row(name, rule, "in the code" if in_code else described(changes), *figures)
    if not errors:
        return verdict(not unfound, "no change was advised.")
    return verdict(
        median(errors) <= MEDIAN_ERROR and max(errors) <= WORST_ERROR and not (slower or unfound),
        f"over {len(errors)} changes the median error is {median(errors):.0%} (target "
        f"{MEDIAN_ERROR:.0%}) and the worst {max(errors):.0%} (target {WORST_ERROR:.0%}); "
        f"{slower} made a job slower, and {unapplied} could not be applied. "
        f"{unfound} of the faults in the code went unfound.",
    )


def tune(names):
    choices = "tuner's change", "job", "sweep's best", "job", "behind"
    heading("workload", *choices, "tuner", "sweep", "share")
    shortfalls, shares = [], []
    for name in names:
        workload = WORKLOADS[name]
        if not workload.sweep:
            continue
        began = time.perf_counter()
        answer = output(*STEPTOP, "tune", "--json", "--epochs", str(workload.epochs), JOB, name)
        tuner_s = time.perf_counter() - began
        chosen = json.loads(answer)["arguments"]

        began = time.perf_counter()
        times = [job_s(name, settings) for settings in workload.sweep]
        sweep_s = time.perf_counter() - began
        best = workload.sweep[times.index(min(times))]

        pairs = [(job_s(name, chosen), job_s(name, best)) for _ in range(REMATCHES)]
        chosen_s, best_s = (statistics.median(side) for side in zip(*pairs, strict=True))

        shortfalls.append(1 - best_s / chosen_s)
        shares.append(tuner_s / sweep_s)
        row(
            name,
            *(described(chosen), f"{chosen_s:.2f} s"),
            *(described(best), f"{best_s:.2f} s", f"{shortfalls[-1]:+.1%}"),
            *(f"{tuner_s:.0f} s", f"{sweep_s:.0f} s ({len(times)} runs)", f"{shares[-1]:.0%}"),
        )
    return not shares or verdict(
        max(shortfalls) <= SHORTFALL and max(shares) <= TIME_SHARE,
        f"at worst the tuner's choice is {max(shortfalls):.1%} behind the sweep's best (target "
        f"{SHORTFALL:.0%}), and takes {max(shares):.0%} of its time (target {TIME_SHARE:.0%}).",
    )


def main():
    parts = {"predict": predict, "tune": tune}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--part", choices=parts)
    parser.add_argument("names", metavar="WORKLOAD", nargs="*", help=", ".join(WORKLOADS))
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STEPTOP_DATA_DIR"] = folder
        chosen = [options.part] if options.part else list(parts)
        held = [parts[part](options.names or list(WORKLOADS)) for part in chosen]
    sys.exit(0 if all(held) else 1)


if __name__ == "__main__":
    main()
