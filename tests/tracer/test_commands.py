"""Commands from a viewer to a real job, and the safe point at which they are carried out."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from torch.utils.data import DataLoader

import steptop
from steptop.protocol.commands import AwaitSteps, Command, SendStacks
from steptop.system import registry
from steptop.tracer import commands, session
from steptop.tracer.core import tracer
from steptop_tui.sources import open_source
from support import looks, sshd
from support.jobs import STEPTOP, run_to_end, write_script
from support.waiting import until
from support.watching import watching

SCRIPT = """
import ctypes, os, time, torch
model = torch.nn.Linear(2, 1)
while not os.path.exists("sleep"):
    model(torch.ones(2)).backward()
    time.sleep(0.01)
open("asleep", "w").close()
while not os.path.exists("hold"): time.sleep(0.01)  # stuck
libc, lock = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
open("holding", "w").close()
libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)  # holds the GIL
"""


def answer(source, command):
    def replies():
        return [reply for reply in source.latest().hosts[0].replies if reply.id == command.id]

    (reply,) = until(replies, bool)
    return reply


def ask(source, action):
    command = Command(action, rank=0)
    assert source.send(command)
    return answer(source, command)


def innermost_line(source):
    (host,) = source.latest().hosts
    stacks = host.ranks[0].stacks
    return host.sites[stacks[0].sites[-1]].text if stacks else ""


@pytest.mark.skipif(bool(sshd.MISSING), reason=str(sshd.MISSING))
def test_a_job_answers_here_and_over_ssh_and_gives_its_stack_when_stuck(tmp_path, monkeypatch):
    run = [STEPTOP, "run", "--headless", write_script(tmp_path, SCRIPT)]
    with (
        closing(sshd.Box(tmp_path / "box", "STEPTOP_RUNTIME_DIR", "STEPTOP_DATA_DIR")) as box,
        subprocess.Popen(run, cwd=tmp_path) as job,
    ):
        monkeypatch.setenv("PATH", f"{box.bin}:{os.environ['PATH']}")
        try:
            until(registry.live_runs, bool)
            with closing(open_source([])) as here, closing(open_source([], ssh=["box"])) as there:
                for source in (here, there):
                    until(source.latest, lambda now: now.last_step > 1)
                    assert ask(source, AwaitSteps(3)).error is None
                    assert ask(source, SendStacks()).error is None and innermost_line(source)
                    assert not source.send(Command(SendStacks(), rank=7))

                (tmp_path / "sleep").touch()
                until((tmp_path / "asleep").exists, bool)
                never = Command(AwaitSteps())
                assert there.send(never)
                ask(there, SendStacks())
                assert innermost_line(there).endswith("# stuck")

                if sys.platform == "linux":
                    (tmp_path / "hold").touch()
                    until((tmp_path / "holding").exists, bool)
                    assert there.send(Command(SendStacks()))
                    until(lambda: innermost_line(there), lambda text: text.endswith("the GIL"))
                job.terminate()
                assert answer(here, never).error == "the rank has ended"
        finally:
            job.terminate()


def batches(model, optimizer, at):
    for at[0], (batch, _) in enumerate(
        zip(DataLoader(torch.ones(9, 2)), DataLoader(range(9)), strict=True)
    ):
        model(batch).sum().backward()
        optimizer.step()


def two_calls(model, optimizer, at):
    for at[0] in range(9):
        (model(torch.ones(2)) + model(torch.ones(2))).backward()
        optimizer.step()


def inference(model, optimizer, at):
    with torch.no_grad():
        for at[0] in range(9):
            model(torch.ones(2))


def by_hand(model, optimizer, at):
    for at[0] in range(9):
        steptop.step()
        for _ in range(2):
            model(torch.ones(2)).backward()


def compiled(model, optimizer, at):
    eager = torch.compiler.disable(lambda: model(torch.ones(2)).backward())

    @torch.compile(backend="eager")
    def step():
        eager()
        eager()

    for at[0] in range(9):
        step()


@pytest.mark.parametrize("loop", [batches, two_calls, inference, by_hand, compiled])
def test_a_task_runs_once_a_step_and_then_marks_go_straight_again(loop, tmp_path, monkeypatch):
    looks.switch_off(monkeypatch)  # they are tasks too
    model, at, seen = torch.nn.Linear(2, 1), [0], []

    def task():
        for _ in range(3):
            seen.append(at[0])
            yield

    with watching(tmp_path):
        session._session.safe_point.schedule(task())
        loop(model, torch.optim.SGD(model.parameters()), at)
        assert tracer.mark is tracer.stamp
    assert seen in ([0, 1, 2], [1, 2, 3])


def test_a_capture_is_waited_out_and_failures_are_answered(tmp_path, monkeypatch):
    ran = []

    def handler(action, _point):
        try:
            ran.append(action.steps)
            1 / action.steps
            yield from [None] * action.steps
            return "trace.json"
        finally:
            ran.append("closed")

    looks.switch_off(monkeypatch)  # one would take a place among the waiting
    monkeypatch.setitem(commands.HANDLERS, AwaitSteps, handler)
    monkeypatch.setattr(commands, "MAX_WAITING", 3)
    with watching(tmp_path) as job:
        for number, steps in enumerate([0, 1, 99, 1]):
            commands.carry_out(Command(AwaitSteps(steps), id=number), session._session.safe_point)
        with monkeypatch.context() as device:
            device.setattr(tracer.devices, "is_capturing", lambda: True)
            steptop.step()
        assert not ran
        steptop.step()
        steptop.step()
    assert ran == [0, "closed", 1, 99, "closed", "closed"]
    with closing(open_source([str(job.recording)])) as source:
        replies = {
            reply.id: reply.path or reply.error for reply in source.latest().hosts[0].replies
        }
        assert not source.send(Command(SendStacks()))
    assert replies == {
        0: "ZeroDivisionError: division by zero",
        1: "trace.json",
        3: "3 commands already wait for the next step",
    }


def test_the_debug_log_says_why_a_probe_stepped_aside(tmp_path):
    script = """
    import logging, torch, steptop
    from steptop.tracer.probes import forward, optimizer
    logging.basicConfig(level=0)
    before = list(logging.root.handlers)
    optimizer.install = lambda patches: {}["no such hook"]
    forward._parameters = lambda module: 1 / 0
    with steptop.watch(quiet=True):
        torch.nn.Linear(2, 1)(torch.ones(2))
    assert (logging.root.handlers, logging.root.level) == (before, 0)
    """
    file = tmp_path / "debug.log"
    environment = {**os.environ, "STEPTOP_DEBUG_LOG": str(file)}
    done = run_to_end([sys.executable, write_script(tmp_path, script)], env=environment)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    for said in (
        "optimizer probe is off: KeyError: 'no such hook'\nTraceback",
        "stopped watching\nTraceback",
        "in _register",
    ):
        assert said in file.read_text()
