"""`steptop run` with the screen on, in a real terminal: the job never depends on it."""

import contextlib
import re
import signal
import subprocess
import sys

import pexpect
import psutil
import pytest

from steptop.replay import load_state
from steptop.system import paths, registry
from support.jobs import STEPTOP, report_of, write_script
from support.running import end, environment, is_gone
from support.waiting import until

WAITING = """
    import os, sys, time
    with open("/dev/stdout", "a") as again:  # as `tee /dev/stdout` opens it
        print("terminal:", sys.stdin.isatty(), file=again)
    with open("pid.new", "w") as file:
        file.write(str(os.getpid()))
    os.rename("pid.new", "pid")
    while not os.path.exists("release"):
        time.sleep(0.02)
"""
SCREEN_ON, SCREEN_OFF = "\x1b[?1049h", "\x1b[?1049l"


@contextlib.contextmanager
def on_screen(folder, ending="", wrapper=(), shell=(), **env):
    script = str(write_script(folder, WAITING + ending))
    program, *arguments = [*shell, STEPTOP, "run", "--record", "run.steptop", *wrapper, script]
    options = {"env": environment(TERM="xterm-256color", **env), "encoding": "utf-8", "timeout": 90}
    with pexpect.spawn(program, arguments, cwd=folder, codec_errors="replace", **options) as screen:
        screen.expect_exact(SCREEN_ON)
        screen.expect("LIVE")
        until((folder / "pid").exists)
        job = psutil.Process(int((folder / "pid").read_text()))
        try:
            yield screen, job
        finally:
            end([job])


def after_the_screen(screen):
    screen.expect_exact(SCREEN_OFF)
    screen.expect(pexpect.EOF)
    screen.close()
    return screen.before.replace("\r\n", "\n")


def finishes_alone(folder, job):
    family = [job, job.parent(), psutil.Process(registry.live_runs()[0].collector_pid)]
    (folder / "release").touch()
    until(lambda: all(map(is_gone, family)))
    assert not list(paths.runtime_dir().iterdir())
    return report_of(folder / "run.steptop")


def test_leaving_keeps_the_job_and_says_how_to_come_back(tmp_path):
    with on_screen(tmp_path, "    sys.exit(5)") as (screen, job):
        screen.send("q")
        said = after_the_screen(screen)
        assert screen.exitstatus == 75 and not is_gone(job)
        assert report_of(re.search(r"steptop attach (\w+)", said)[1])["status"] == "running"
        assert finishes_alone(tmp_path, job)["exit_code"] == 5
    assert load_state(tmp_path / "run.steptop").output == "terminal: True\n"
    assert str(tmp_path / "run.steptop.log") in said


def test_leaving_from_a_slurm_shell_says_to_keep_it_open(tmp_path):
    shell = ("bash", "-mc", '"$@"; true', "bash")
    with on_screen(tmp_path, shell=shell, SLURM_PTY_PORT="1") as (screen, job):
        screen.send("q")
        assert "Keep this shell open: the SLURM step" in after_the_screen(screen)
        assert finishes_alone(tmp_path, job)["status"] == "finished"


def test_a_flooding_job_outlives_a_stopped_viewer_and_collector_and_a_closed_terminal(tmp_path):
    flood = """
    sys.stdout.write(("0123456789" * 9 + "\\n") * 400_000)
    while sys.platform == "linux" and os.fstat(1).st_blocks * 512 > 4e6:
        time.sleep(0.02)
    open("small again", "w").close()
    while not os.path.exists("end"):
        time.sleep(0.02)
    print("the end")
    """
    with on_screen(tmp_path, flood) as (screen, job):
        viewer = psutil.Process(screen.pid)
        collector = psutil.Process(registry.live_runs()[0].collector_pid)
        viewer.suspend()
        collector.suspend()
        (tmp_path / "release").touch()
        until((tmp_path / "small again").exists)
        collector.resume()
        viewer.resume()
        screen.ptyproc.fileobj.close()
        until(lambda: is_gone(viewer))
        family = [job, collector]
        (tmp_path / "end").touch()
        until(lambda: all(map(is_gone, family)))
    state, log = load_state(tmp_path / "run.steptop"), tmp_path / "run.steptop.log"
    assert state.ended.exit_code == 0 and state.output.endswith("the end\n")
    assert (tmp_path / "run.steptop").stat().st_size < 1e5 and log.stat().st_mode & 0o777 == 0o600
    whole = b"terminal: True\n" + (b"0123456789" * 9 + b"\n") * 400_000 + b"the end\n"
    assert subprocess.check_output([STEPTOP, "logs"], timeout=60) == whole


@pytest.mark.parametrize("victim", ["collector", "supervisor"])
def test_either_of_our_processes_keeps_the_log_and_the_input_going(tmp_path, victim):
    with on_screen(tmp_path, "    print('got', input('sure? '))") as (screen, job):
        collector = psutil.Process(registry.live_runs()[0].collector_pid)
        (collector if victim == "collector" else job.parent()).kill()
        (tmp_path / "release").touch()
        screen.expect("Input >")
        screen.send("yes\r")
        log = tmp_path / "run.steptop.log"
        until(lambda: log.read_text() == "terminal: True\nsure? yes\ngot yes\n")


def test_a_prompt_gets_no_end_of_file_when_all_of_steptop_is_killed(tmp_path):
    asking = """
    import select
    open("readable", "w").write(str(select.select([0], [], [], 0)[0]))
    """
    with on_screen(tmp_path, asking) as (screen, job):
        pids = (registry.live_runs()[0].collector_pid, job.ppid(), screen.pid)
        end(ours := [psutil.Process(pid) for pid in pids])
        until(lambda: all(map(is_gone, ours)))
        (tmp_path / "release").touch()
        until(lambda: is_gone(job))
    assert (tmp_path / "readable").read_text() == "[]"


def test_prompts_wait_and_are_answered_after_a_later_attach(tmp_path):
    asking = """
    import getpass
    name, secret = input("name? "), getpass.getpass()
    breakpoint()
    print("rest", repr(sys.stdin.read()), name, len(secret))
    """
    log = tmp_path / "run.steptop.log"
    with on_screen(tmp_path, asking) as (screen, job):
        screen.send("q")
        after_the_screen(screen)
        (tmp_path / "release").touch()
        with pexpect.spawn(STEPTOP, ["attach"], env=environment(TERM="xterm"), timeout=90) as later:
            for asked, shown, answer in [
                ("name? ", "Input >", "q [b]\r"),
                ("Password: ", "Password:", "hunter2\r"),
                ("(Pdb) ", "(Pdb)", "c\r"),
                ("(Pdb) c\n", "c", "\x04"),
            ]:
                until(lambda asked=asked: log.read_text().endswith(asked))
                later.expect_exact(shown)
                later.send(answer)
            later.expect("ENDED")
        assert is_gone(job)
    assert log.read_text().endswith("rest '' q [b] 7\n") and "hunter2" not in log.read_text()


def test_richs_bar_moves_in_the_log_and_stays_out_of_the_scripts_files(tmp_path):
    bars = """
    import torch
    from rich.console import Console
    from rich.progress import Progress
    with open("own", "w") as own, Progress(console=Console(file=own)) as private:
        private.add_task("private")
        with Progress() as progress:
            task, began = progress.add_task("epoch"), time.monotonic()
            while not os.path.exists("seen"):
                progress.update(task, completed=42, refresh=True)
                time.sleep(0.002)
    print("took", time.monotonic() - began)
    """
    log = tmp_path / "run.steptop.log"
    with on_screen(tmp_path, bars) as (screen, _):
        (tmp_path / "release").touch()
        until(lambda: "42%" in log.read_text())
        (tmp_path / "seen").touch()
        said = after_the_screen(screen)
    assert said.count("42%") == 1 and "\x1b" not in (tmp_path / "own").read_text()
    assert log.read_text().count("epoch") <= float(re.search(r"took (\S+)", said)[1]) + 4


def test_a_redirected_input_stays_the_jobs(tmp_path):
    script = write_script(tmp_path, "print('got', input())")
    with pexpect.spawn("sh", ["-c", f"echo data | {STEPTOP} run {script}"], timeout=90) as terminal:
        terminal.expect("got data")
        terminal.expect(pexpect.EOF)


def test_in_a_slurm_step_leaving_waits_for_the_job(tmp_path):
    with on_screen(tmp_path, "    sys.exit(5)", SLURM_PTY_PORT=1) as (screen, _):
        screen.send("q")
        screen.expect("killed with this SLURM step.*interrupts the job")
        screen.send("\r")
        screen.expect("LIVE")
        screen.send("q")
        screen.expect("steptop waits")
        (tmp_path / "release").touch()
        screen.expect(pexpect.EOF)
    assert screen.exitstatus == 5


def test_as_a_containers_command_leaving_waits_for_the_job(tmp_path):
    container = ["--user", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run(["sh", "-c", f"unshare {' '.join(container)} true"]).returncode:
        pytest.skip("needs pid namespaces")
    command = [*container, STEPTOP, "run", str(write_script(tmp_path, WAITING + "    sys.exit(5)"))]
    options = {"cwd": tmp_path, "env": environment(TERM="xterm"), "timeout": 90}
    with pexpect.spawn("unshare", command, **options) as screen:
        screen.expect("LIVE")
        screen.send("q")
        screen.expect("killed with this container")
        (tmp_path / "release").touch()
        screen.expect(pexpect.EOF)
    assert screen.exitstatus == 5


def test_the_printed_command_stops_a_job_behind_a_shell(tmp_path):
    wrapper = ("--", "bash", "-c", f'{sys.executable} "$0"; touch next')
    with on_screen(tmp_path, wrapper=wrapper) as (screen, job):
        screen.send("q")
        command = re.search(r"To stop it: +(.*)", after_the_screen(screen))[1]
        subprocess.run(command, shell=True, check=True)
        until(lambda: is_gone(job) and not registry.live_runs())
    assert (tmp_path / "run.steptop.log").read_text().count("KeyboardInterrupt") == 1
    assert not (tmp_path / "next").exists()


def test_what_a_shell_leaves_in_the_background_is_not_hung_up_on(tmp_path):
    line = f'{sys.executable} "$0" <&0 & until [ -e leave ]; do sleep 0.02; done'
    with on_screen(tmp_path, "    open('went on', 'w')", ("--", "bash", "-c", line)) as (screen, _):
        (tmp_path / "leave").touch()
        after_the_screen(screen)
        (tmp_path / "release").touch()
        until((tmp_path / "went on").exists)


def test_a_failures_traceback_is_on_the_terminal_afterwards(tmp_path):
    with on_screen(tmp_path, "    raise KeyError('no such layer')") as (screen, _):
        (tmp_path / "release").touch()
        said = after_the_screen(screen)
    assert screen.exitstatus == 1
    assert "Traceback (most recent call last):\n  File" in said
    assert said.index("KeyError: 'no such layer'") < said.index("train.py, failed after")


def test_ctrl_c_offers_to_interrupt(tmp_path):
    with on_screen(tmp_path) as (screen, job):
        screen.sendintr()
        screen.expect("(?i)interrupt")
        assert not is_gone(job)
        screen.send("i")
        assert after_the_screen(screen).count("KeyboardInterrupt") == 1
    assert screen.signalstatus == signal.SIGINT


def test_sigterm_reaches_the_job_and_closes_the_screen(tmp_path):
    with on_screen(tmp_path) as (screen, _):
        screen.kill(signal.SIGTERM)
        assert "killed after" in after_the_screen(screen)
    assert screen.signalstatus == signal.SIGTERM


def test_sigterm_reaches_a_job_behind_a_shell(tmp_path):
    wrapper = ("--", "bash", "-c", f'{sys.executable} "$0"; touch next')
    with on_screen(tmp_path, wrapper=wrapper) as (screen, job):
        screen.kill(signal.SIGTERM)
        after_the_screen(screen)
        until(lambda: is_gone(job))
    assert not (tmp_path / "next").exists()


def test_a_killed_viewer_costs_nothing(tmp_path):
    with on_screen(tmp_path) as (screen, job):
        screen.kill(signal.SIGKILL)
        assert finishes_alone(tmp_path, job)["status"] == "finished"
