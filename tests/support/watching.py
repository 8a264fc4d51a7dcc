"""Watches code in the test's own process, with a real collector."""

import contextlib
import inspect
from pathlib import Path

import steptop
from support.jobs import Job


@contextlib.contextmanager
def watching(folder):
    """Yields a Job whose report is filled in when the block ends."""
    recording = Path(folder, f"run-{len(list(Path(folder).glob('*.steptop')))}.steptop")
    job = Job(Path(inspect.stack(0)[2].filename), recording, 0, "", "", {})
    with steptop.watch(record=recording) as run:
        yield job
    job.report = run.report()


def shape(job):
    """Each loop that made a step, as (kind, steps, optimizer steps)."""
    loops = [loop for loop in job.rank["loops"] if loop["steps"]]
    return [(loop["kind"], loop["steps"], loop["optimizer_steps"]) for loop in loops]
