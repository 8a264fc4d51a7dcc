"""The habits of `support/habits_job.py` come out the same, watched and bare."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import habits_job
from support.jobs import report_of, run_job

SCRIPT = Path(habits_job.__file__)
USUAL = (
    "threads", "finalizers", "settings", "shared_iterator", "lengths", "own_fetcher", "identities",
    "stack_levels", "tracebacks", "recursion", "signals", "built_ins",
)  # fmt: skip


def python(*args):
    command = [sys.executable, SCRIPT, *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def steps(report):
    return sum(loop["steps"] for rank in report["ranks"] for loop in rank["loops"])


def test_the_usual_habits(tmp_path):
    job = run_job(tmp_path, SCRIPT, *USUAL)
    assert job.stdout.splitlines() == python(*USUAL), job.stderr
    assert "finalizers (100, 1, (1," in job.stdout and "signals 200" in job.stdout
    assert job.report["stepped_aside"] is None and steps(job.report) > 100


def test_under_watch_with_its_second_thread(tmp_path):
    said = python("watch", tmp_path / "run.steptop", "threads", "finalizers", "closes_descriptors")
    assert said[0] == "threads 1" and said[1].startswith("finalizers (100, 1, (1,")
    assert said[2] == "closes_descriptors []"
    assert steps(report_of(tmp_path / "run.steptop")) > 100


def test_watching_goes_on_without_descriptors_and_after_they_are_closed(tmp_path):
    job = run_job(tmp_path, SCRIPT, "no_descriptors", "closes_descriptors")
    assert job.exit_code == 0 and job.stdout.endswith("closes_descriptors []\n")
    assert job.report["stepped_aside"] is None and job.rank["wall_s"] > 2.1


def test_without_room_for_its_thread_the_agent_steps_aside_and_says_so(tmp_path):
    job = run_job(tmp_path, SCRIPT, "no_room_for_a_thread")
    assert job.exit_code == 0 and "thread" in job.report["stepped_aside"]


def test_a_workers_stack_is_read_without_cutting_its_sleep_short(tmp_path):
    job = run_job(tmp_path, SCRIPT, "sleeps_in_c")
    assert job.stdout == "sleeps_in_c 0\n"
    assert job.finding("hang")["where"] == job.line("stalled")


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", "finished"), ("sys.exit(1)", "ended"), ("1 / 0", "failed")]
)
def test_a_watched_script_claims_success_only_if_it_ran_to_its_end(tmp_path, ending, status):
    source = f"import sys, steptop; steptop.watch(record='run.steptop', quiet=True); {ending}"
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, capture_output=True, timeout=100)
    assert report_of(tmp_path / "run.steptop")["status"] == status
