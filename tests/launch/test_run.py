"""The command line of `steptop run`, and what it says."""

import os
import subprocess

import pytest
from click.testing import CliRunner

from steptop.system import paths, registry
from steptop_tui.cli import group
from support.jobs import STEPTOP, report_of, run_job, write_script
from support.waiting import until

ECHO = "import sys; print(__name__, sys.argv[1:])"


def run(folder, *arguments, **env):
    command = [STEPTOP, "run", *arguments]
    options = {"cwd": folder, "env": {**os.environ, **env}, "capture_output": True, "text": True}
    return subprocess.run(command, **options)


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"], ["--", "train.py"]])
def test_what_follows_the_target_is_the_jobs(tmp_path, target):
    write_script(tmp_path, ECHO)
    arguments = ["--name", "its", "-m", "--", "--help", "a b"]
    done = run(tmp_path, "--name", "ours", *target, *arguments)
    assert (done.returncode, done.stdout) == (0, f"__main__ {arguments}\n")
    assert report_of("ours")["status"] == "finished"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "name what to run"),
        (["-m"], "name what to run"),
        (["absent.py"], "absent.py: no such file"),
        (["."], "it is a directory"),
        (["-m", "absent.train"], "no such module"),
        (["--", "absent"], "no such command"),
        (["--record", "absent/a.steptop", "train.py"], "directory does not exist"),
        (["--record", ".", "train.py"], "it is a directory"),
        (["--name", " ", "train.py"], "name must have"),
        (["--ignore", "hnag", "train.py"], "Did you mean 'hang'?"),
        (["--threshold", "hang=soon", "train.py"], "number of seconds"),
    ],
)
def test_bad_input_gets_one_line_and_starts_nothing(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    write_script(tmp_path, "open('started', 'w')")
    result = CliRunner().invoke(group, ["run", *arguments])
    assert result.exit_code == 2 and words in result.output and result.output.count("\n") == 1
    assert os.listdir(tmp_path) == ["train.py"] and not os.listdir(paths.runtime_dir())


def test_a_program_that_cannot_start_leaves_nothing(tmp_path):
    write_script(tmp_path, "#!/absent/interpreter\n", "program").chmod(0o700)
    done = run(tmp_path, "--record", "a.steptop", "--", "./program")
    assert done.returncode == 2 and done.stderr.startswith("steptop: cannot run ./program")
    assert os.listdir(tmp_path) == ["program"] and not os.listdir(paths.runtime_dir())


def test_a_recording_is_never_overwritten(tmp_path):
    (tmp_path / "a.steptop").write_text("precious")
    done = run(tmp_path, "--record", "a.steptop", "--", "true")
    assert (tmp_path / "a.steptop").read_text() == "precious"
    assert f"recorded to {tmp_path}/a-2.steptop" in done.stderr
    assert report_of(tmp_path / "a-2.steptop")["exit_code"] == 0


def test_an_unwritable_data_directory_does_not_stop_the_job(tmp_path):
    (tmp_path / "file").touch()
    done = run(tmp_path, "--", "echo", "trained", STEPTOP_DATA_DIR=str(tmp_path / "file/data"))
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert done.stderr.count("is not recorded") == 1 and "finished" in done.stderr


def test_old_automatic_recordings_make_room(tmp_path):
    run(tmp_path, "--name", "old", "--", "true")
    done = run(tmp_path, "--name", "new", "--", "true", STEPTOP_MAX_RECORDINGS="0.001kB")
    assert "steptop deleted old-" in done.stderr
    assert [path.name[:3] for path in paths.data_dir().glob("*.steptop")] == ["new"]


def test_a_moved_threshold_alerts_once_and_an_ignored_rule_never(tmp_path):
    source = """
        import os, time, torch
        torch.autograd.set_detect_anomaly(True)
        model = torch.nn.Linear(1, 1)
        for step, x in enumerate(torch.utils.data.DataLoader(torch.ones(40, 1))):
            model(x).sum().backward()
            for _ in range(2 * (step == 30)):  # in all, less than the default
                os.path.exists("alerted") or time.sleep(4.5)  # stuck
    """
    options = ["--threshold", "hang=3", "--ignore", "anomaly-mode", "--on-alert", "touch alerted"]
    job = run_job(tmp_path, source, launcher=options)
    (alert,) = [line for line in job.stderr.splitlines() if line.startswith("steptop: [hang] ")]
    assert job.line("stuck") in alert
    assert "anomaly" not in job.stderr and "anomaly-mode" not in job.warnings


def test_training_that_outlives_its_command_is_still_recorded(tmp_path):
    source = """
        import os, time, torch
        for _ in torch.utils.data.DataLoader(range(10**6)):
            time.sleep(0.02)
            if os.path.exists("release"):
                break
    """
    write_script(tmp_path, source)
    python = STEPTOP.removesuffix("steptop") + "python"
    seen = f"{STEPTOP} report --json a.steptop | grep -q 'wall[_]s'"
    shell = f"{python} train.py >/dev/null 2>&1 & until {seen}; do sleep 1; done"
    try:
        done = run(tmp_path, "--record", "a.steptop", "--", "sh", "-c", shell)
        assert done.returncode == 0 and "training goes on" in done.stderr
        assert report_of(tmp_path / "a.steptop")["status"] == "running"
    finally:
        (tmp_path / "release").touch()
    until(lambda: not registry.live_runs())
    assert report_of(tmp_path / "a.steptop")["status"] == "finished"


def test_a_job_on_too_old_a_torch_gets_one_line(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.2.2'")
    write_script(tmp_path, "import torch")
    done = run(tmp_path, "train.py")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 0 and "torch 2.2.2" in line
