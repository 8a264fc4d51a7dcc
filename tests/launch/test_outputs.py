"""--on-alert, --stop-on, --metrics and steptop.metrics(), read by the tools that they are for."""

import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from steptop.collector import stopper
from steptop.collector.sinks import SinkContext, SinkError, metrics, on_alert
from steptop.diagnosis.finding import Finding
from steptop.model.job import Job
from steptop.protocol.entries import RunInfo
from steptop.system import paths
from support.exact_runs import steptop
from support.jobs import run_job
from support.scripted import Host

NAME = 'it\'s "$(touch pwned)" \\'
HANG = Finding("hang", "critical", "No progress at $(touch pwned).", "Look.")
HANGS = """
    import json, signal, sys, time, torch, steptop
    from torch.utils.data import DataLoader

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    model = torch.nn.Linear(4, 1)
    for step, x in enumerate(DataLoader(torch.ones(200, 4), 4), 1):
        model(x).sum().backward()
        steptop.log(**{'a "b"\\\\': 2.5, "huge": 1e300})
        time.sleep(0.01)
        if step == 40:
            print(json.dumps(steptop.metrics()), flush=True)
            time.sleep(150)
"""


def test_one_job_tells_is_stopped_and_feeds_the_other_tools(tmp_path, subtests):
    flags = ["--name", NAME, "--threshold", "hang=2", "--stop-on", "hang"]
    flags += ["--on-alert", "cat >> told", "--metrics", "prometheus:new/run.prom"]
    job = run_job(tmp_path, HANGS, launcher=[*flags, "--metrics", "tensorboard:board"])
    steps = job.loop("train")["steps"]

    with subtests.test("stop-on"):
        assert (job.exit_code, job.report["status"]) == (1, "killed")
        assert "as --stop-on hang asks" in job.stderr
        assert job.report["failure"]["type"] == "hang"

    with subtests.test("on-alert"):
        events = [json.loads(line) for line in (tmp_path / "told").read_text().splitlines()]
        assert ("alert", "hang") in [(event["event"], event.get("rule")) for event in events]
        assert (events[-1]["event"], events[-1]["status"]) == ("ended", "killed")
        assert {event["name"] for event in events} == {NAME}
        assert not (tmp_path / "pwned").exists()

    with subtests.test("metrics()"):
        figures = json.loads(job.stdout)
        phases = [value for key, value in figures.items() if key.startswith("phase_s/")]
        assert figures["step_s"] == pytest.approx(sum(phases)) and figures["step_s"] >= 0.01
        assert figures["samples_per_s"] == pytest.approx(4 / figures["step_s"])
        assert "utilization" not in figures

    with subtests.test("Prometheus"):
        file = tmp_path / "new/run.prom"
        families = {f.name: f.samples for f in text_string_to_metric_families(file.read_text())}
        assert [sample[1:3] for sample in families["steptop_steps"]] == [
            ({"run": NAME, "rank": "0"}, steps)
        ]
        assert "forward" in {sample.labels["phase"] for sample in families["steptop_phase_seconds"]}
        assert {s.labels["name"]: s.value for s in families["steptop_logged"]}['a "b"\\'] == 2.5
        assert families["steptop_running"][0].value == 0
        assert file.stat().st_mode == job.script.stat().st_mode  # the exporter is another user
        assert os.listdir(file.parent) == ["run.prom"]

    with subtests.test("TensorBoard"):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        board = EventAccumulator(str(tmp_path / "board")).Reload()
        assert board.Scalars("steptop/step_s")[-1].step == steps
        assert board.Scalars('steptop/logged/a "b"\\')[-1].value == 2.5
        assert board.Scalars("steptop/logged/huge")[-1].value == math.inf


def test_metrics_are_empty_when_nothing_watches():
    import steptop as package

    assert package.metrics() == {}


def test_the_first_metrics_are_not_from_a_tick_that_began_before_the_call(tmp_path):
    host, sink = Host(), metrics.create(SinkContext(None, {}, print, tmp_path, 0o22))
    host.rank.begin()
    asked = paths.metrics_dir(tmp_path) / str(host.job.ranks[0].info.pid)
    asked.parent.mkdir()
    asked.touch()
    sink.on_state(Job([host.job]))
    assert (asked.read_text(), sink.every_s) == ("", 0)
    host.rank.train(40)
    sink.on_state(Job([host.job]))
    assert "step_s" in json.loads(asked.read_text()) and sink.every_s == metrics.EVERY_S


def test_a_job_that_ignores_sigterm_is_killed_after_its_grace():
    code = "import signal, time; signal.signal(15, lambda *_: print(flush=True)); print(flush=True)"
    command = [sys.executable, "-c", f"{code}; time.sleep(150)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        stop, pids = stopper.Stopper(["hang"]), lambda: {job.pid}
        others = [Finding("slow-code", "warning", "", ""), Finding("hang", "info", "", "")]
        assert stop.check(others, pids, 0) is None
        assert stop.check([Finding("rank-desync", "critical", "", "")], pids, 0).rule == "hang"
        job.stdout.readline()
        assert stop.check([HANG], pids, 29_000_000) is None and job.poll() is None
        stop.check([], pids, 30_000_000)
        assert job.wait() == -signal.SIGKILL


@pytest.mark.parametrize(
    ("command", "complaint", "printed"),
    [
        ("echo no route >&2; exit 7", "exit code 7", ["--on-alert: no route"]),
        ("sleep 99", "stopped", []),
    ],
)
def test_a_command_that_fails_or_hangs(tmp_path, monkeypatch, command, complaint, printed):
    monkeypatch.setattr(on_alert, "TIMEOUT_S", 60 if printed else 0.1)
    run, lines = RunInfo("1", "run", [], "host", str(tmp_path), 0.0, "0", "linux"), []
    context = SinkContext(run, {"on_alert": command}, lambda t, _: lines.append(t), tmp_path, 0o22)
    with pytest.raises(SinkError, match=complaint):
        on_alert.create(context).on_finding(HANG, several_ranks=False)
    assert lines == printed


@pytest.mark.parametrize(
    ("flags", "table", "cause"),
    [
        (["--metrics", "wandb:x"], "", "tensorboard:DIR or prometheus:FILE"),
        (["--metrics", "prometheus:train.py"], "", "not steptop's"),
        (["--metrics", "tensorboard:train.py"], "", "File exists"),
        (["--stop-on", "hnag"], "", "Did you mean 'hang'"),
        (["--ignore", "hang"], 'stop-on = ["hang"]', "could never stop"),
        ([], 'on-alert = "touch pwned"', "not taken from a file"),
        ([], 'metrics = ["prometheus:pwned"]', "not taken from a file"),
    ],
)
def test_a_mistake_is_named_before_the_job_starts(tmp_path, monkeypatch, flags, table, cause):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("open('pwned', 'w')")
    Path("pyproject.toml").write_text(f"[tool.steptop]\n{table}")
    result = steptop("run", *flags, "train.py")
    assert result.exit_code == 2 and cause in result.stderr
    assert Path("train.py").read_text() == "open('pwned', 'w')" and not Path("pwned").exists()
