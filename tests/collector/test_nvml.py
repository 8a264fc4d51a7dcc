import os
from contextlib import closing

import pynvml
import pytest

from steptop.collector.sensors import Sensors
from steptop.collector.sensors.base import SensedProcess, SensorError, Targets
from steptop.collector.sensors.isolated import Isolated
from steptop.collector.sensors.nvml import Nvml
from steptop.protocol.entries import DriverReading, RankInfo
from support.jobs import python_path
from support.nvidia import Driver, Gpu
from support.scripted import Host
from support.waiting import until

PID = 4100


def read(uuid="bbb", pid=PID):
    rank = RankInfo(0, pid, device="cuda:0", device_uuid=uuid)
    sensor = Nvml()
    try:
        (reading,) = sensor.read(Targets((rank,), (SensedProcess(pid, 0),)))
    finally:
        sensor.close()
    return reading


def test_the_gpu_is_found_by_uuid_and_not_by_index(monkeypatch):
    ours = Gpu("GPU-bbb", 93, 0x4 | 0x40 | 0x1, {PID: 3000, 77: 500}, {PID: 60, 77: 33})
    driver = Driver(Gpu("GPU-aaa", 5), ours).install(monkeypatch)
    assert read() == DriverReading(
        0, "NVML", 0.93, 0.6, 3500, 16 * 10**9, 215.5, 300.0, 71, 1200, 1900,
        ["power cap", "thermal"], other_processes=1, other_memory=500, default_power_limit_w=350.0,
    )  # fmt: skip
    assert driver.sessions == 0


def test_what_a_mig_slice_lacks_is_unknown_and_not_zero(monkeypatch):
    lacking = ("UtilizationRates", "ProcessUtilization", "PowerUsage", "ComputeRunningProcesses")
    Driver(Gpu("MIG-bbb"), unsupported=lacking).install(monkeypatch)
    reading = read()
    assert reading.memory_total == 16 * 10**9
    assert reading.utilization is reading.own_utilization is None
    assert reading.power_w is reading.other_processes is None


@pytest.mark.parametrize(
    "absent",
    [
        ("CurrentClocksEventReasons", "TemperatureV"),
        ("CurrentClocksThrottleReasons", "Temperature"),
    ],
)
def test_older_and_newer_drivers(monkeypatch, absent):
    Driver(Gpu("GPU-bbb", clock_reasons=0x80), absent=absent).install(monkeypatch)
    assert (read().throttle_reasons, read().temperature_c) == (["power brake"], 71)


def test_in_a_container_the_job_is_not_taken_for_a_neighbour(monkeypatch):
    Driver(Gpu("GPU-bbb", 90, 0, {999_001: 3000}, {999_001: 90})).install(monkeypatch)
    reading = read()
    assert (reading.other_processes, reading.own_utilization) == (0, None)


def test_without_a_uuid_the_gpu_is_the_one_that_lists_the_rank(monkeypatch):
    Driver(Gpu("GPU-aaa", 5), Gpu("GPU-bbb", 70, 0, {PID: 1})).install(monkeypatch)
    assert read(uuid=None).utilization == 0.7
    with pytest.raises(SensorError, match="does not list"):
        read(uuid=None, pid=PID + 1)


def test_a_machine_without_the_driver_gets_a_reason(monkeypatch):
    def no_library(name):
        raise OSError(name)

    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", no_library)
    with pytest.raises(SensorError, match="Not Found"):
        read()


def test_the_driver_is_left_alone_unless_a_rank_uses_cuda():
    assert not Nvml().wanted(Targets((RankInfo(0, PID, device="mps:0"),)))
    assert not Nvml().wanted(Targets((RankInfo(0, PID, device="cuda:0", rocm=True),)))


FAULTS = "import ctypes\ndef nvmlInit(): ctypes.string_at(0)"
TALKS = """
import sys
sys.path.remove({folder!r})
del sys.modules["pynvml"]
from support.nvidia import Driver, Gpu
sys.modules["pynvml"].nvmlLib = Driver(Gpu("GPU-bbb", 93))
print("a driver's own words", end="")
"""


def isolated(tmp_path, monkeypatch, pynvml_source):
    (tmp_path / "pynvml.py").write_text(pynvml_source)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{python_path()}")
    return closing(Isolated(Nvml())), Targets((RankInfo(0, PID, device="cuda:0"),))


def test_a_library_that_crashes_takes_only_its_own_process(tmp_path, monkeypatch):
    opened, targets = isolated(tmp_path, monkeypatch, FAULTS)
    with opened as sensor:
        for _ in range(2):
            with pytest.raises(SensorError, match=r"library crashed .Segmentation fault"):
                sensor.read(targets)
    host, entries = Host(device="cuda:0"), []
    host.rank.begin().train(2)
    with closing(Sensors()) as sensors:  # the collector's own set
        until(lambda: entries.extend(sensors.poll(host.job)) or "library crashed" in str(entries))


def test_readings_and_reasons_come_through_from_that_process(tmp_path, monkeypatch):
    opened, targets = isolated(tmp_path, monkeypatch, TALKS.format(folder=str(tmp_path)))
    with opened as sensor:
        assert sensor.read(targets)[0].utilization == 0.93
        with pytest.raises(SensorError, match="does not list"):
            sensor.read(Targets((RankInfo(0, 1, device="cuda:0", device_uuid="other"),)))


@pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="needs an NVIDIA GPU")
def test_a_real_driver():
    pynvml.nvmlInit()
    uuid = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(0))
    pynvml.nvmlShutdown()
    assert read(uuid).clock_mhz > 0
