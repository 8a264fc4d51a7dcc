"""How much `steptop run` delays a script's start and exit, and whether short runs exit cleanly.

    python benchmarks/startup.py [--runs 50]

Each watched run has an exit code of its own, and every third has a bare one beside it. Medians are
compared. steptop's modules are compiled to bytecode first, as they are by an install.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import steptop
import steptop_tui

STEPTOP = str(Path(sys.executable).with_name("steptop"))
MOST_START_S, MOST_EXIT_S = 0.3, 0.5
# Importing torch varies by more than all that is measured here. So torch's own part is left out:
# it ends when the agent begins to be imported, or else when the import returns.
SCRIPT = """
import time
moments = {"first line": time.time()}
import json, sys

class Clock:
    def find_spec(self, name, path=None, target=None):
        if name == "steptop":
            moments.setdefault("torch done", time.time())

sys.meta_path.insert(0, Clock())
import torch
moments.setdefault("torch done", time.time())
model = torch.nn.Linear(2, 1)
for x in torch.utils.data.DataLoader(torch.ones(20, 2)):
    moments.setdefault("first step", time.time())
    model(x).sum().backward()
moments["last line"] = time.time()
print(json.dumps(moments))
sys.exit(int(sys.argv[1]))
"""


def run(command, code):
    """Seconds by stage, and whether the exit code was the script's."""
    began = time.time()
    done = subprocess.run([*command, str(code)], capture_output=True)
    ended, moments = time.time(), json.loads(done.stdout)
    stages = {
        "to the first line": moments["first line"] - began,
        "from torch to the first step": moments["first step"] - moments["torch done"],
        "exit": ended - moments["last line"],
    }
    return stages, done.returncode == code


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    runs = parser.parse_args().runs
    bare, watched = [], []
    for package in (steptop, steptop_tui):
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ["STEPTOP_RUNTIME_DIR"] = os.environ["STEPTOP_DATA_DIR"] = folder
        script = Path(folder, "short.py")
        script.write_text(SCRIPT)
        for number in range(runs):
            print(f"\rrun {number + 1} of {runs}", end="", file=sys.stderr)
            if number % 3 == 0:
                bare.append(run([sys.executable, script], number % 100))
            watched.append(run([STEPTOP, "run", "--headless", script], number % 100))
    print(file=sys.stderr)

    added = {}
    for stage in bare[0][0]:
        without, with_us = (
            statistics.median(stages[stage] for stages, _ in side) for side in (bare, watched)
        )
        added[stage] = with_us - without
        print(f"{stage:29} bare {without:.3f} s, watched {with_us:.3f} s: {added[stage]:+.3f} s")
    exit_s = added.pop("exit")
    start_s, own_codes = sum(added.values()), sum(right for _, right in watched)
    print(f"start delayed by {start_s:.3f} s (limit {MOST_START_S})")
    print(f"exit delayed by {exit_s:.3f} s (limit {MOST_EXIT_S})")
    print(f"{own_codes} of {runs} runs exited with the script's own code")
    return start_s >= MOST_START_S or exit_s >= MOST_EXIT_S or own_codes < runs


if __name__ == "__main__":
    sys.exit(main())
