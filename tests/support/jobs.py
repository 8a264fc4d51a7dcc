"""Runs a script under the real `steptop run --headless` and reads its report."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

STEPTOP = str(Path(sys.executable).with_name("steptop"))
ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Job:
    script: Path
    recording: Path
    exit_code: int
    stdout: str
    stderr: str
    report: dict

    @property
    def rank(self):
        return self.report["ranks"][0]

    def loops(self, kind):
        return [loop for loop in self.rank["loops"] if loop["kind"] == kind]

    def loop(self, kind):
        (only,) = self.loops(kind)
        return only

    @property
    def warnings(self):
        return [f["rule"] for f in self.report["findings"] if f["severity"] != "info"]

    def finding(self, rule):
        return next(f for f in self.report["findings"] if f["rule"] == rule)

    def line(self, mark):
        """The path:line of the script's line that ends with `# mark`."""
        lines = enumerate(self.script.read_text().splitlines(), 1)
        return f"{self.script}:{next(n for n, text in lines if text.endswith(f'# {mark}'))}"


def write_script(folder, source, name="train.py"):
    script = Path(folder, name)
    script.write_text(textwrap.dedent(source))
    return script


def run_job(folder, source, *args, launcher=(), env=None):
    """`source` is a script's text or path. It can import the simulated device as `simdevice`."""
    script = source if isinstance(source, Path) else write_script(folder, source)
    recording = Path(folder, f"run-{len(list(Path(folder).glob('*.steptop')))}.steptop")
    paths = os.pathsep.join([str(ROOT / "demos"), str(ROOT / "tests")])
    done = subprocess.run(
        [STEPTOP, "run", "--headless", "--record", recording, *launcher, script, *args],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    return Job(script, recording, done.returncode, done.stdout, done.stderr, report_of(recording))


def report_of(*recordings):
    command = [STEPTOP, "report", *recordings, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def cost(scope, phase, clock="cost_s"):
    return scope["phases"].get(phase, {}).get(clock, 0.0)
