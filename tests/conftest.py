import shutil
import tempfile

import pytest


@pytest.fixture(autouse=True)
def private_folders(monkeypatch, tmp_path):
    """Keeps each test's sockets and recordings apart from the user's and from other tests'."""
    sockets = tempfile.mkdtemp(prefix="st-", dir="/tmp")  # socket paths must be short
    monkeypatch.setenv("STEPTOP_RUNTIME_DIR", sockets)
    monkeypatch.setenv("STEPTOP_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    shutil.rmtree(sockets, ignore_errors=True)
