"""Following a process that is not our child."""

import subprocess
import sys

import pytest

from steptop.system import registry
from steptop.system.processes import FollowedProcess, await_exit
from support.waiting import until

# As in the moments after a SIGKILL, the first thread has ended and another holds the lock.
LINGERS = """
import ctypes, os, pathlib, sys, threading
from steptop.system import registry
registry.claim(pathlib.Path(sys.argv[1]))
threading.Thread(target=lambda: (os.read(0, 1), os._exit(0))).start()
ctypes.CDLL(None).pthread_exit(None)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows such a process as a zombie")
def test_a_zombie_has_not_ended_while_one_of_its_threads_holds_its_files(tmp_path):
    folder = tmp_path / "run"
    with subprocess.Popen([sys.executable, "-c", LINGERS, folder], stdin=subprocess.PIPE) as child:
        followed = FollowedProcess(child.pid)
        until(lambda: not followed.is_alive())
        assert registry.is_claimed(folder) and not followed.has_ended()
        child.stdin.close()
        await_exit([child.pid], timeout_s=90)
        assert followed.has_ended() and not registry.is_claimed(folder)
    assert followed.has_ended()
