"""How far steptop and naive timers are from the simulated device's own record.

    python benchmarks/attribution.py

The error is the share of the loop's time that is booked to the wrong phase. A phase's truth is
the device's busy time in it, plus the time for which the device sat idle while the host was in it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

STEPTOP = str(Path(sys.executable).with_name("steptop"))
DEMOS = Path(__file__).resolve().parents[1] / "demos"
STEPS = 80
# Seconds to load a batch, and whether the device augments it or the script reads the loss back.
CASES = {
    "blocking copy": (0.005, None),
    "loading hidden by the device": (0.04, None),
    "starved device": (0.15, None),
    "augmentation on the device": (0.005, "augment"),
    "read-back, then host work": (0.005, "read back"),
}


def job(case):
    import simdevice
    import torch

    load_s, extra = CASES[case]
    naive, truth, queue = Counter(), Counter(), simdevice.queue

    @contextmanager
    def timed(phase):
        began, reached = time.perf_counter(), max(time.perf_counter(), queue.drained_at)
        yield
        naive[phase] += time.perf_counter() - began
        truth[phase] += max(time.perf_counter(), queue.drained_at) - reached

    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return STEPS

        def __getitem__(self, index):
            with timed("data"):
                time.sleep(load_s)
                return torch.randn(64, 512)

    torch.set_num_threads(1)
    model, mixing = torch.nn.Linear(512, 512).to("sim"), torch.eye(512).to("sim")
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    queue.drain()
    for x in torch.utils.data.DataLoader(Batches(), batch_size=None):
        with timed("transfer"):
            x = x.to("sim")
        with timed("other"):
            x = x @ mixing if extra == "augment" else x
        with timed("forward"):
            loss = model(x).sum()
        with timed("backward"):
            loss.backward()
        with timed("optimizer"):
            optimizer.step()
        if extra == "read back":
            with timed("other"):
                loss.item()
                time.sleep(0.03)
    queue.drain()
    print(json.dumps({"naive": naive, "truth": truth}))


def error(figures, truth):
    """Of shares, since sampling itself makes the run a little longer."""
    total, true_total = sum(figures.values()), sum(truth.values())
    names = {*figures, *truth}
    return sum(abs(figures.get(n, 0) / total - truth.get(n, 0) / true_total) for n in names) / 2


def measure(case, events):
    with tempfile.TemporaryDirectory() as folder:
        recording = f"{folder}/run.steptop"
        command = [STEPTOP, "run", "--headless", "--record", recording, __file__, case]
        environment = {**os.environ, "PYTHONPATH": str(DEMOS), "SIM_EVENTS": events}
        done = subprocess.run(command, env=environment, capture_output=True, check=True)
        report = json.loads(subprocess.check_output([STEPTOP, "report", recording, "--json"]))
    phases = report["ranks"][0]["loops"][0]["phases"]
    return {name: times["cost_s"] for name, times in phases.items()}, json.loads(done.stdout)


def main():
    print("| Loop | Naive timers | steptop, events | steptop, sampled |\n|---|---|---|---|")
    for case in CASES:
        by_events, script = measure(case, "1")
        sampled, _ = measure(case, "0")  # held against the run that no wait has disturbed
        errors = (error(one, script["truth"]) for one in (script["naive"], by_events, sampled))
        print(f"| {case} | " + " | ".join(f"{one:.1%}" for one in errors) + " |", flush=True)


if __name__ == "__main__":
    job(sys.argv[1]) if len(sys.argv) > 1 else main()
