"""The fast tier: `--fast` skips a test once it starts a process or the app, or imports torch.

The `slow` mark is for a test that takes long in another way, or very long. Those run first, as
do Hypothesis's tests, which count as marked.
"""

import sys

import pytest

STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
IMPORTS = ("torch", "textual.pilot")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="no process, app or torch")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: starts first, and is left out by --fast")
    if config.getoption("fast"):
        sys.addaudithook(_audit)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    return (yield from _guarded(item.config))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return (yield from _guarded(collector.config))


def pytest_collection_modifyitems(config, items):
    slow = [item for item in items if _is_slow(item)]
    others = [item for item in items if not _is_slow(item)]
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=slow)
        slow = []
    items[:] = slow + others


def _is_slow(item):
    return item.get_closest_marker("slow") or hasattr(item.obj, "hypothesis")


_guarding = False


def _guarded(config):
    global _guarding
    before, _guarding = _guarding, config.getoption("fast")
    try:
        return (yield)
    finally:
        _guarding = before


def _audit(event, arguments):
    if _guarding and (event in STARTS or (event == "import" and arguments[0].startswith(IMPORTS))):
        pytest.skip("needs a process, the app or torch", allow_module_level=True)
