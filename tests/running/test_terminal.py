"""`steptop run` with the screen on, in a real terminal: the job never depends on it."""

import contextlib
import os
import re
import signal
import sys

import pexpect
import psutil
import pytest

from steptop.analysis.replay import load_state
from steptop.wire import addresses
from support.jobs import STEPTOP, report_of, write_script
from support.running import end, environment, is_gone
from support.waiting import until

WAITING = """
    import os, sys, time
    with open("/dev/stdout", "a") as again:  # as `tee /dev/stdout` opens it
        print("input:", repr(sys.stdin.read()), file=again)
    with open("pid.new", "w") as file:
        file.write(str(os.getpid()))
    os.rename("pid.new", "pid")
    while not os.path.exists("release"):
        time.sleep(0.02)
"""
SCREEN_ON, SCREEN_OFF = "\x1b[?1049h", "\x1b[?1049l"


@contextlib.contextmanager
def on_screen(folder, ending=""):
    arguments = ["run", "--record", "run.steptop", str(write_script(folder, WAITING + ending))]
    options = {"env": environment(TERM="xterm-256color"), "encoding": "utf-8", "timeout": 90}
    with pexpect.spawn(STEPTOP, arguments, cwd=folder, codec_errors="replace", **options) as screen:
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
    family = [job, job.parent(), psutil.Process(addresses.live_runs()[0].collector_pid)]
    (folder / "release").touch()
    until(lambda: all(map(is_gone, family)))
    assert not list(addresses.runtime_dir().iterdir())
    return report_of(folder / "run.steptop")


def test_leaving_keeps_the_job_and_says_how_to_come_back(tmp_path):
    with on_screen(tmp_path, "    sys.exit(5)") as (screen, job):
        screen.send("q")
        said = after_the_screen(screen)
        assert screen.exitstatus == 75 and not is_gone(job)
        assert report_of(re.search(r"steptop attach (\w+)", said)[1])["status"] == "running"
        assert finishes_alone(tmp_path, job)["exit_code"] == 5
    assert load_state(tmp_path / "run.steptop").output == "input: ''\n"


def test_a_flooding_job_outlives_a_stopped_viewer_and_collector_and_a_closed_terminal(tmp_path):
    flood = """
    for megabytes, then in [(40, "small again"), (20, "flooded")]:
        sys.stdout.write("0123456789" * 100_000 * megabytes + "\\n")
        while os.fstat(1).st_size > megabytes * 900_000:
            time.sleep(0.02)
        open(then, "w").close()
    while not os.path.exists("end"):
        time.sleep(0.02)
    print("the end")
    """
    with on_screen(tmp_path, flood) as (screen, job):
        viewer = psutil.Process(screen.pid)
        collector = psutil.Process(addresses.live_runs()[0].collector_pid)
        viewer.suspend()
        collector.suspend()
        (tmp_path / "release").touch()
        until((tmp_path / "small again").exists)
        collector.resume()
        until((tmp_path / "flooded").exists)
        viewer.resume()
        screen.ptyproc.fileobj.close()
        until(lambda: is_gone(viewer))
        family = [job, collector]
        (tmp_path / "end").touch()
        until(lambda: all(map(is_gone, family)))
    state = load_state(tmp_path / "run.steptop")
    assert state.ended.exit_code == 0 and state.output.endswith("the end\n")
    assert state.output_skipped > 15e6 and (tmp_path / "run.steptop").stat().st_size < 5e6


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the output lies on a disk")
def test_without_its_collector_the_output_is_on_no_disk_and_can_still_be_read(tmp_path):
    with on_screen(tmp_path) as (screen, job):
        psutil.Process(addresses.live_runs()[0].collector_pid).kill()
        screen.expect("DISCONNECTED")
        screen.send("q")
        path = re.search(r"tail -f (\S+)", after_the_screen(screen))[1]
        with open(path) as output:
            assert output.read() == "input: ''\n"
        assert os.readlink(f"/proc/{job.pid}/fd/1").startswith("/memfd:")


def test_a_failures_traceback_is_on_the_terminal_afterwards(tmp_path):
    with on_screen(tmp_path, "    raise KeyError('no such layer')") as (screen, _):
        (tmp_path / "release").touch()
        screen.expect("ENDED")
        screen.send("q")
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


def test_a_killed_viewer_costs_nothing(tmp_path):
    with on_screen(tmp_path) as (screen, job):
        screen.kill(signal.SIGKILL)
        assert finishes_alone(tmp_path, job)["status"] == "finished"
