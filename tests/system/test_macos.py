"""What macOS and its psutil do, staged on any system."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from steptop.collector import sockets
from steptop.collector.monitors.stacks import StackReader
from steptop.collector.sensors import system
from steptop.collector.sensors.base import SensedProcess, Targets
from steptop.collector.sensors.memory import MemorySurvey
from steptop.launch import link
from steptop.model.state import HostState
from steptop.protocol import control
from steptop.protocol.counters import STACK_SIGNAL, stack_path
from steptop.protocol.entries import RankInfo
from steptop.system import cores
from steptop.system.registry import LiveRun
from steptop.tuner.processes import kill_all
from support.waiting import until


def raising(kind):
    def fail(*args):
        raise kind("(ipc/mig) array not large enough")

    return fail


def own_reading():
    targets = Targets((RankInfo(0, os.getpid()),), (SensedProcess(os.getpid(), 0),))
    return system.SystemSensor(MemorySurvey()).read(targets)[0]


def test_figures_that_psutil_cannot_give_are_the_only_ones_lost(monkeypatch):
    limit = own_reading().memory_limit
    monkeypatch.setattr(psutil, "virtual_memory", raising(RuntimeError))
    monkeypatch.setattr(psutil.Process, "num_fds", raising(RuntimeError))
    reading = own_reading()
    assert reading.memory_available is reading.processes[0].open_files is None
    assert reading.cores and reading.memory and reading.memory_limit == pytest.approx(limit, 0.01)


def test_the_tuner_does_without_the_available_memory(monkeypatch):
    from steptop.tuner.watchdog import free_bytes

    total = psutil.virtual_memory().total
    monkeypatch.setattr(psutil, "virtual_memory", raising(RuntimeError))
    assert 0 < free_bytes() < total


@pytest.mark.parametrize(("second", "slow"), [(b"Efficiency\0", 4), (b"Performance\0", 0)])
def test_efficiency_cores_are_known_by_name(monkeypatch, second, slow):
    answers = {"hw.perflevel1.name": second, "hw.perflevel1.logicalcpu": bytes([4, 0, 0, 0])}
    monkeypatch.setattr(psutil, "MACOS", True)
    monkeypatch.setattr(cores, "_sysctl", lambda name: answers.get(name, b""))
    assert cores.efficiency_cores.__wrapped__() == slow


def test_a_script_whose_command_line_cannot_be_read_is_ended_all_the_same(monkeypatch):
    with psutil.Popen(["sleep", "60"]) as script:
        monkeypatch.setattr(psutil.Process, "cmdline", raising(SystemError))
        kill_all([script])
        assert script.wait(30) < 0


def test_a_send_ends_even_if_it_may_block(monkeypatch):
    monkeypatch.setattr(link, "SEND_FLAGS", 0)
    near, far = socket.socketpair()
    near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    with far:
        collector = link.CollectorLink(LiveRun("", "", Path(), Path(), 0, 0.0), near)
        for _ in range(30):
            collector.send(control.Ask(1, 1))
        collector.close()
        assert 0 < far.recv(1 << 16).count(b"\n") < 30


HOLDS_THE_GIL = """
import ctypes, faulthandler, os, sys
file = open(sys.argv[1].format(os.getpid()), "a")
faulthandler.register(int(sys.argv[2]), file)
print(flush=True)
sum(range(10**12)) if sys.argv[3] == "computes" else ctypes.PyDLL(None).sleep(600)
"""


@pytest.mark.parametrize("how", ["computes", "sleeps"])
def test_without_proc_only_a_process_that_computes_is_signalled(tmp_path, monkeypatch, how):
    arguments = [str(stack_path(tmp_path, "{}")), str(int(STACK_SIGNAL)), how]
    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_GIL, *arguments], stdout=-1) as job:
        try:
            job.stdout.readline()
            time.sleep(0.1)
            monkeypatch.setattr(psutil, "LINUX", False)
            reader, stack = StackReader(tmp_path, job.pid), stack_path(tmp_path, job.pid)
            reader.ask(0)
            moments = iter(range(0, 10**9, 10_000))  # any CPU time at all fills such a gap

            def look():
                reader.signal_if_unanswered(next(moments), within_us=0)
                time.sleep(0.03)
                return stack.read_text()

            if how == "computes":
                assert "<module>" in until(look)
            else:
                assert look() + look() + look() == ""
        finally:
            job.kill()


def test_all_of_a_long_runs_files_are_kept_fresh(tmp_path, monkeypatch):
    class Config:
        lock_fd = -1

        def live_run(self, pid):
            return LiveRun("", "", tmp_path, Path(), pid, 0.0)

    old = stack_path(tmp_path, 1)
    old.touch()
    os.utime(old, (0, 0))
    monkeypatch.setattr(sockets, "RENEW_EVERY_S", 0)
    own = sockets.Sockets(Config(), HostState())
    own.renew()
    own.close()
    assert min(old.stat().st_atime, old.stat().st_mtime) > time.time() - 3600


def test_a_decoder_is_known_where_sysconfig_gives_a_link_to_the_standard_library():
    source = """if True:
        import json, sysconfig
        linked = {**sysconfig.get_paths(), "stdlib": "/opt/homebrew/opt/python/lib"}
        sysconfig.get_paths = lambda *args, **kwargs: linked
        from steptop.tracer import data_parts
        code = data_parts._described(json.loads.__code__)
        print(code.kind, data_parts._library(code))
    """
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "decoding json\n"
