"""Jobs that go on until a test lets them end, so that faults can be dealt to them meanwhile."""

import contextlib
import os
import subprocess
from pathlib import Path

import psutil

from steptop.model.job import Job
from steptop.recording import RecordingError
from steptop.replay import load_state
from steptop.reports.report import report
from steptop.system import registry
from steptop.system.processes import FollowedProcess
from support.jobs import STEPTOP, write_script
from support.waiting import until

# The model's steps do not depend on how long the test takes: it waits in a loop of its own.
TRAINING = """
    import os, sys, time, torch
    from torch.utils.data import DataLoader

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)

    def train():
        for x in DataLoader(torch.randn(40, 4), batch_size=4, shuffle=True):
            model(x).square().mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
                    weight.grad = None

    def wait():
        while not os.path.exists("release"):
            time.sleep(0.02)
            yield 0

    class Waiting(torch.utils.data.IterableDataset):
        __iter__ = staticmethod(wait)

    train()
    for _ in DataLoader(Waiting()):
        pass
    train()
    print(model.weight.tolist(), torch.rand(1).item())
"""
IDLING = """
    import os, time
    open("started", "w").close()
    while not os.path.exists("release"):
        time.sleep(0.02)
"""


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or FollowedProcess(process.pid).has_ended()
    return True


def end(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def recorded_steps(recording):
    with contextlib.suppress(RecordingError):
        return sum(rank.steps for rank in load_state(recording).ranks.values())
    return 0


def environment(**more):
    return {**os.environ, **{k: str(v) for k, v in more.items()}}


class Running:
    """`steptop run --headless` in a folder and a process group of its own."""

    def __init__(self, folder, source, *, launcher=(), wrapper=(), record=None, **env):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.recording = record or self.folder / "run.steptop"
        script = write_script(self.folder, source)
        with open(self.folder / "out", "w") as out, open(self.folder / "err", "w") as err:
            self.process = psutil.Popen(
                [*wrapper, STEPTOP, "run", "--record", self.recording, *launcher, script],
                cwd=self.folder,
                env=environment(**env),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(psutil.NoSuchProcess):
            end([*self.process.children(recursive=True), self.process])
        self.release()

    @property
    def stdout(self):
        return (self.folder / "out").read_text()

    @property
    def stderr(self):
        return (self.folder / "err").read_text()

    @property
    def run(self):
        return until(
            lambda: [run for run in registry.live_runs() if run.recording == self.recording]
        )[0]

    @property
    def collector(self):
        return psutil.Process(self.run.collector_pid)

    @property
    def job(self):
        return self._child("train.py")

    def told(self, words):
        return sum(
            line.startswith("steptop: ") and words in line for line in self.stderr.split("\n")
        )

    def started(self):
        until((self.folder / "started").exists)
        return self

    def trains(self):
        """Waits until further steps have been recorded."""
        before = recorded_steps(self.recording)
        until(lambda: recorded_steps(self.recording) > before)

    def release(self):
        (self.folder / "release").touch()

    def finish(self):
        self.release()
        return self.process.wait(120)

    def report(self):
        return report(Job([load_state(self.recording)]))

    def _child(self, words):
        def find():
            children = self.process.children()
            named = [one for one in children if words in " ".join(one.cmdline())]
            return [one for one in named if STEPTOP not in one.cmdline()]  # not yet past its fork

        return until(find)[0]
