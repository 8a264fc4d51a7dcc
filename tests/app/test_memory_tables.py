"""The device's box and the tables about memory, in the replay of a job that ran out of it."""

import contextlib
import re

import torch
from torch.utils.data import DataLoader

from steptop_tui.sources import open_source
from steptop_tui.views.system import SystemView
from steptop_tui.views.tabs import TABS
from support.accelerators import Cuda
from support.screens import in_event_loop, showing
from support.watching import watching

GB = 10**9


def recorded(folder, monkeypatch, overflows, weights=GB):
    cuda = Cuda(monkeypatch)
    cuda.total, cuda.allocated = 24 * GB, weights
    model = cuda.model(0, 0, activations=3 * weights)
    with watching(folder) as job:
        for x in DataLoader(torch.ones(320, 3), batch_size=32):
            model(x).backward()
        with contextlib.suppress(RuntimeError):
            cuda.model(0, 0, activations=30 * GB * overflows)(x)
    return open_source([str(job.recording)])


@in_event_loop
async def test_enter_leads_from_the_system_to_the_peak_and_its_parts(tmp_path, monkeypatch):
    async with showing(recorded(tmp_path, monkeypatch, overflows=False)) as screen:
        system = await screen.press(str(TABS.index(SystemView) + 1))
        assert "4.0 GB / 24.0 GB" in system and "20.0 GB, for a batch of ~160" in system
        assert re.search(r"activations +3.0 GB .* 75%", await screen.press("enter"))
        assert re.search(r"backward +4.0 GB", await screen.press("tab"))
        assert "No variable was seen to grow" in await screen.press("tab")


@in_event_loop
async def test_after_an_error_it_shows_that_moment_and_no_larger_batch(tmp_path, monkeypatch):
    async with showing(recorded(tmp_path, monkeypatch, overflows=True)) as screen:
        assert "for a batch of" not in await screen.press(str(TABS.index(SystemView) + 1))
        assert "when it ran out in forward" in await screen.press("enter")


@in_event_loop
async def test_a_toy_models_batch_is_not_scaled_up_without_end(tmp_path, monkeypatch):
    source = recorded(tmp_path, monkeypatch, overflows=False, weights=GB // 1000)
    async with showing(source, size=(160, 45)) as screen:
        assert "for a batch of ~8,192" in await screen.press(str(TABS.index(SystemView) + 1))
