"""Each demo shows the problem that it names. The timer demo also runs in the install tests."""

import re
import subprocess

import pytest

from support.exact_runs import steptop
from support.jobs import ROOT, STEPTOP, cost, report_of


def demo(name, *options):
    """What it printed, and its report."""
    done = subprocess.run([STEPTOP, "demo", name, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, report_of(name + "-fixed" * ("--fix" in options))


def rules(report):
    return [found["rule"] for found in report["findings"]]


def test_the_list_and_what_is_not_on_it():
    assert "steptop compare starved starved-fixed" in steptop("demo").stdout
    for words, why in (("resnot", "choose from resnet"), ("resnet --fix", "nothing is wrong")):
        result = steptop("demo", *words.split())
        assert result.exit_code == 2
        assert why in result.stderr


def test_resnet():
    said, report = demo("resnet", "--seconds=1", "--device=cpu")
    assert "accuracy" in said
    assert [loop["kind"] for loop in report["ranks"][0]["loops"]] == ["train", "eval"]


@pytest.mark.parametrize("flops_per_s", [2**42, 2**46, 2**48])
def test_on_a_fast_gpu_the_copy_stays_quick_and_fits_dockers_shared_memory(
    monkeypatch, flops_per_s
):
    monkeypatch.syspath_prepend(ROOT / "demos")
    import hardware
    import resnet
    import starved

    monkeypatch.setattr(hardware, "flops_per_s", lambda device: flops_per_s)
    rows, width = hardware.batch_shape(None, starved.STEP_S)
    assert 6 * hardware.LAYERS * rows * width**2 == pytest.approx(flops_per_s * starved.STEP_S, 0.1)
    batch_bytes = sum(part.nbytes for part in hardware.Batches(4, rows)[0])
    assert batch_bytes / 5e9 < starved.STEP_S / 50  # at the pace of a slow copy
    assert batch_bytes * 8 * 3 < 64e6  # each worker has two waiting, and one in hand
    enlarge = resnet.network(resnet.torch.device("meta"), 32)[0]
    step_s = 32 * enlarge.size**2 * resnet.FLOPS_A_PIXEL / flops_per_s
    assert step_s > (0.02 if flops_per_s <= 2**46 else 0.005)


def test_copy():
    said, report = demo("copy", "--seconds=4", "--device=sim")
    (loop,) = report["ranks"][0]["loops"]
    assert "SIMULATED" in said
    # On a busy machine the host lags, and there is less in the queue for the copy to wait for.
    keeps_up = (loop["utilization"]["estimate"] or 0) > 0.95
    assert cost(loop, "transfer", "host_s") > (3 if keeps_up else 1) * cost(loop, "transfer")


def test_the_fixed_timer_sees_the_work():
    said, _ = demo("timer", "--fix", "--seconds=1", "--device=sim")
    (inside_ms,) = re.findall(r"inside forward ([\d.]+) ms", said)
    assert float(inside_ms) > 50


def test_models():
    _, report = demo("models", "--seconds=3", "--device=sim")
    small, large = report["ranks"][0]["loops"]
    assert cost(large, "transfer", "host_s") > cost(small, "transfer", "host_s")


def test_starved_and_its_fix():
    assert rules(demo("starved", "--seconds=6", "--device=sim")[1])[0] == "input-bound"
    demo("starved", "--seconds=6", "--device=sim", "--fix")
    assert "x as fast" in steptop("compare", "starved", "starved-fixed").stdout


def test_teardown_has_its_real_cause():
    _, report = demo("teardown", "--seconds=1", "--device=cpu")
    stall = next(found for found in report["findings"] if found["rule"] == "teardown-stall")
    assert "forkserver" in stall["advice"]
