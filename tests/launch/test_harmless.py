"""Under `steptop run --headless`, a script keeps its streams, signals, start-up and exit code."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pexpect
import pytest

from support.jobs import STEPTOP, run_job, write_script
from support.running import IDLING, Running, environment, is_gone
from support.waiting import until

COUNTING = """
    import os, signal, time
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda got, _: os.write(1, signal.Signals(got).name.encode() + b" "))
    signal.signal(signal.SIGUSR2, lambda *_: os._exit(3))
    open("started", "w").close()
    print("ready", flush=True)
    while not os.path.exists("release"):
        time.sleep(0.02)
"""


def test_a_script_reads_as_it_does_alone(tmp_path):
    (site := tmp_path / "site").mkdir()
    write_script(site, "import builtins; builtins.customized = True", "sitecustomize.py")
    script = write_script(
        tmp_path,
        """
        import pdb, signal, sitecustomize, subprocess, sys, torch
        print(customized, sitecustomize.__file__, sys.path[:2], sys.argv, __name__, __spec__)
        print([signal.getsignal(number) for number in (1, 2, 10, 12, 15)])
        child = "import sys; print(customized, sys.path[:2], 'steptop' in sys.modules)"
        print(subprocess.check_output([sys.executable, "-c", child], stderr=subprocess.STDOUT))
        model = torch.nn.Linear(2, 1)
        with torch.profiler.profile() as profile:
            for x in torch.utils.data.DataLoader(torch.ones(6, 2)):
                model(x).sum().backward()
        print(sorted((event.key, event.count) for event in profile.key_averages()))
        print(input("name? "))
        pdb.set_trace()
        print("after the debugger")
        def fail():
            raise KeyError("the script's own")
        fail()
        """,
    )

    def run(*command):
        return subprocess.run(
            [*command, script, "--name", "x"],
            env=environment(PYTHONPATH=site),
            input="typed\np model.in_features * 21\nc\n",
            capture_output=True,
            text=True,
        )

    bare, watched = run(sys.executable), run(STEPTOP, "run")
    assert "42" in bare.stdout and "after the debugger" in bare.stdout
    assert (watched.returncode, watched.stdout) == (1, bare.stdout)
    assert bare.stderr[bare.stderr.index("Traceback") :] in watched.stderr
    assert "failed after" in watched.stderr and "6 steps" in watched.stderr


def other_pythons():
    candidates = ("python2.7", *(f"python3.{minor}" for minor in range(6, 16)))
    folders = os.get_exec_path()
    paths = (os.path.join(folder, name) for name in candidates for folder in folders)
    found = {os.path.realpath(path) for path in paths if os.access(path, os.X_OK)}
    return sorted(path for path in found if "shims" not in path)


def test_other_pythons_are_not_disturbed(tmp_path):
    pythons = [sys.executable, *other_pythons(), *os.environ.get("OTHER_PYTHONS", "").split()]
    probe = "import sys; print(sys.path, sorted(m for m in sys.modules if 'steptop.' in m))"
    loop = ["sh", "-c", 'for python; do "$python" -c "$0" 2>&1; done', probe, *pythons]
    bare = subprocess.check_output(loop, text=True)
    watched = subprocess.run([STEPTOP, "run", "--", *loop], capture_output=True, text=True)
    assert bare.count("\n") == len(pythons) and watched.stdout == bare


def test_an_environment_without_steptop_runs_unwatched_and_is_named_once(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    write_script(tmp_path, "", "torch.py")
    source = """
        import subprocess, sys, torch
        subprocess.run([sys.executable, "-c", "import torch"])
        print("trained")
    """
    job = run_job(tmp_path, source, launcher=("--", tmp_path / "env/bin/python"))
    assert (job.exit_code, job.stdout) == (0, "trained\n")
    before_summary = job.stderr.partition("finished in")[0]
    assert before_summary.count("install steptop in that environment") == 1


def test_short_runs_exit_with_their_own_codes(tmp_path):
    """benchmarks/startup.py does this 50 times with torch."""

    def run(code):
        command = [STEPTOP, "run", "--", "sh", "-c", f"exit {code}"]
        return subprocess.run(command, capture_output=True).returncode

    codes = [0, 1, 2, 75, 137, 255]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, codes)) == codes


def test_each_signal_arrives_once_however_it_is_sent(tmp_path):
    with Running(tmp_path, COUNTING) as job:
        until(lambda: len(job.started().process.children()) == 2 and "ready" in job.stdout)
        expected = ["ready"]
        for send in (os.kill, os.killpg):
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
                send(job.process.pid, number)
                expected.append(number.name)
                until(lambda: len(job.stdout.split()) >= len(expected))
        job.process.send_signal(signal.SIGUSR2)  # relayed after any doubles
        assert job.process.wait(60) == 3
    assert job.stdout.split() == expected


def test_a_signal_is_passed_on_while_the_main_thread_runs_no_handler(tmp_path):
    source = """if True:
        import signal, subprocess, threading
        from steptop.launch.signals import SignalForwarder
        relay = SignalForwarder()
        job = subprocess.Popen(["sleep", "20"])
        relay.serve(job)
        threading.Timer(0.2, signal.raise_signal, [signal.SIGUSR2]).start()  # on that thread
        print(job.wait())
    """
    assert subprocess.check_output([sys.executable, "-c", source]) == b"%d\n" % -signal.SIGUSR2


def test_one_ctrl_c_arrives_once(tmp_path):
    script = write_script(tmp_path, COUNTING)
    with pexpect.spawn(STEPTOP, ["run", "--headless", str(script)], cwd=tmp_path) as terminal:
        terminal.expect("ready", timeout=60)
        terminal.sendintr()
        terminal.expect("SIGINT", timeout=60)
        terminal.kill(signal.SIGUSR2)
        terminal.expect(pexpect.EOF, timeout=60)
    assert b"SIGINT" not in terminal.before and terminal.exitstatus == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_run_dies_of_the_signal_that_its_job_died_of(tmp_path, number):
    with Running(tmp_path, IDLING) as job:
        job.started().process.send_signal(number)
        assert job.process.wait(60) == -number
    assert (job.report()["status"], job.report()["exit_code"]) == ("killed", 128 + number)


def test_the_job_and_its_collector_outlive_a_killed_run(tmp_path):
    with Running(tmp_path, IDLING + "    print('done')") as job:
        until(lambda: len(job.started().process.children()) == 2)
        family, collector, folder = job.process.children(), job.collector, job.run.folder
        job.process.kill()
        job.process.wait()
        assert not is_gone(collector)
        job.release()
        until(lambda: all(map(is_gone, [*family, collector])))
    assert job.stdout == "done\n" and not folder.exists()
    assert job.report()["exit_code"] is None


@pytest.mark.parametrize(
    ("number", "line"),
    [
        (signal.SIGINT, "PYTHON | cat; touch next"),
        (signal.SIGTERM, "PYTHON | cat; touch next"),
        (signal.SIGUSR1, "sh -c 'timeout 600 PYTHON; touch next'; touch next"),
        (signal.SIGTERM, "trap 'kill $!; touch trapped; exit' TERM; PYTHON & wait"),
        (signal.SIGINT, "trap 'kill -INT $!; touch trapped' INT; PYTHON & wait; wait"),
    ],
    ids=["interrupt", "pipe", "nested", "trap", "interrupt-trap"],
)
def test_a_signal_reaches_a_script_behind_a_shell_once(tmp_path, number, line):
    text = line.replace("PYTHON", f"{sys.executable} train.py")
    write_script(tmp_path, f"#!/bin/bash\n{text}", "train.sh").chmod(0o755)
    with Running(tmp_path, COUNTING, launcher=("--", "./train.sh")) as job:
        until(lambda: "ready" in job.stdout)
        below = job.process.children(recursive=True)
        (script,) = (one for one in below if one.cmdline() == [sys.executable, "train.py"])
        job.process.send_signal(number)
        until(lambda: number.name in job.stdout)
        if number != signal.SIGINT:
            job.process.wait(60)
        until(lambda: "trap" not in line or (tmp_path / "trapped").exists())
        script.send_signal(signal.SIGUSR2)
        until(lambda: is_gone(script) and is_gone(job.process))
    assert job.stdout.split() == ["ready", number.name]
    assert number == signal.SIGINT or not (tmp_path / "next").exists()
