import gc
import os
import shutil
import signal
import tempfile
from unittest import mock

import pytest

from steptop import debug_log
from support import reaper

pytest_plugins = ["support.thrift", "support.tiers"]


def pytest_configure():
    reaper.start()
    # A shell's `&` and `nohup` ignore signals, and the tests' jobs would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def own_environment():
    """A command that a test runs in this process may set variables, or start the debug log."""
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(debug_log, "path", debug_log.path),
        mock.patch.object(debug_log.log, "disabled", debug_log.log.disabled),
    ):
        yield


@pytest.fixture(autouse=True)
def no_callback_of_hypothesis():
    """It stays after a property test, and swallows a Ctrl-C that comes during a collection."""
    gc.callbacks[:] = [c for c in gc.callbacks if "hypothesis" not in getattr(c, "__module__", "")]


@pytest.fixture(autouse=True)
def private_folders(own_environment, monkeypatch, tmp_path):
    """Keeps each test's sockets and recordings apart from the user's and from other tests'."""
    sockets = tempfile.mkdtemp(prefix="st-", dir="/tmp")  # socket paths must be short
    monkeypatch.setenv("STEPTOP_RUNTIME_DIR", sockets)
    monkeypatch.setenv("STEPTOP_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    shutil.rmtree(sockets, ignore_errors=True)
